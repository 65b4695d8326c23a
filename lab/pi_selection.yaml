# python -m lab.reproduce pi_selection. Each `run` follows `python -m`, and $n is the world.
# Learning rates and the best mix are from pi_selection_tuning.yaml. All kinds of hint share the rate of action_obs,
# which is 16e-4. Summaries, skills and checklists are by a script, lab/scripted.py, and so is the judge.
title: Choosing hints in the lab
every_run: >
  --student tiny-reader --env_args '{"world": $n}' --seed $n --updates 40 --lr 16e-4 --eval_every 0 --eval_samples 4
  --eval_temperature 0.7 --save_every 0

arms:
  action_obs: {label: action_obs, repeats: 10, plot: true, run: pi_selection --score_tasks 36}
  mismatched: {label: mismatched, repeats: 10, plot: true, run: pi_selection --score_tasks 36 --pi mismatched}
  action: {label: action, repeats: 5, run: pi_selection --score_tasks 36 --pi action}
  padded: {label: padded, repeats: 5, run: pi_selection --score_tasks 36 --pi padded}
  summary: {label: summary (scripted), repeats: 5, run: pi_selection --score_tasks 36 --pi summary}
  skill: {label: skill (scripted), repeats: 5, run: pi_selection --score_tasks 36 --pi skill}
  checklist: {label: checklist (scripted), repeats: 5, run: pi_selection --score_tasks 36 --pi checklist}
  other_domain: {label: other_domain, repeats: 5, run: pi_selection --score_tasks 36 --pi other_domain}

  key_only: &passcode
    label: "passcode: key_only"
    repeats: 5
    run: pi_selection --score_tasks 36 --pi key_only --env passcode --env_args '{"env_args":{"world":$n}}'
  trajectory_key:
    <<: *passcode
    label: "passcode: trajectory_key"
    run: pi_selection --score_tasks 36 --pi trajectory_key --env passcode --env_args '{"env_args":{"world":$n}}'
  trajectory_decoy:
    <<: *passcode
    label: "passcode: trajectory_decoy"
    run: pi_selection --score_tasks 36 --pi trajectory_decoy --env passcode --env_args '{"env_args":{"world":$n}}'
  mismatched_key:
    <<: *passcode
    label: "passcode: mismatched_key"
    run: pi_selection --score_tasks 36 --pi mismatched_key --env passcode --env_args '{"env_args":{"world":$n}}'
  untrained:
    <<: *passcode
    label: "passcode: untrained"
    run: baselines.grpo --updates 0 --max_new_tokens 12 --env passcode --env_args '{"env_args":{"world":$n}}'

  mix_5: {label: mix 0.5, repeats: 5, run: pi_selection --score_tasks 0 --grpo_weight 0.5}
  mix_9: {label: mix 0.9, repeats: 10, plot: true, run: pi_selection --score_tasks 0 --grpo_weight 0.9}
  mix_99: {label: mix 0.99, repeats: 5, run: pi_selection --score_tasks 0 --grpo_weight 0.99}
  mix_999: {label: mix 0.999, repeats: 5, run: pi_selection --score_tasks 0 --grpo_weight 0.999 --lr 8e-4}
  grpo: {label: GRPO (weight 1), repeats: 10, plot: true, run: pi_selection --grpo_weight 1}
  grpo_file: {label: baselines/grpo.py, repeats: 10, run: baselines.grpo --max_new_tokens 12 --lr 8e-4}

  # A world that forgives more mistakes, so that the untrained student has successes to choose from.
  contrast:
    label: "mixed pool: contrast"
    repeats: 8
    run: >
      pi_selection --env_args '{"world": $n, "mistakes": 6}' --pool mixed --pool_rollouts 96 --pool_size 4
      --utility_rollouts 0 --select contrast --lr 8e-4
  random:
    label: "mixed pool: random"
    repeats: 8
    run: >
      pi_selection --env_args '{"world": $n, "mistakes": 6}' --pool mixed --pool_rollouts 96 --pool_size 4
      --utility_rollouts 0 --select random --reuse $contrast
  shift:
    label: "mixed pool: shift"
    repeats: 8
    run: >
      pi_selection --env_args '{"world": $n, "mistakes": 6}' --pool mixed --pool_rollouts 96 --pool_size 4
      --utility_rollouts 0 --select shift --reuse $contrast
  judged:
    label: "mixed pool: contrast, with a judge"
    repeats: 8
    run: >
      pi_selection --env_args '{"world": $n, "mistakes": 6}' --pool mixed --pool_rollouts 96 --pool_size 4
      --utility_rollouts 0 --select contrast --judge lab.scripted:judge --reuse $contrast

columns:
  selected_utility: U x 100
  selected_shift: D x 100
  selected_contrast: E x 100
  selected_from_losses: "% from failures"

claims:
  - {text: A task's own trajectory beats a mismatched one, arm: action_obs, above: mismatched, by: 30}
  - {text: The key alone has more utility than with a trajectory, arm: key_only, above: trajectory_key, by: 0, measure: selected_utility}
  - {text: It has more than with a mismatched trajectory, arm: key_only, above: mismatched_key, by: 0, measure: selected_utility}
  - {text: It has more than a trajectory with a decoy, arm: key_only, above: trajectory_decoy, by: 0, measure: selected_utility}
  - {text: The key alone teaches nothing, arm: key_only, above: untrained, at_most: 5}
  - {text: A decoy against the true key, arm: trajectory_decoy, above: trajectory_key}
  - {text: Contrast beats random on the mixed pool, arm: contrast, above: random, by: 5}
  - {text: Contrast with a judge beats random, arm: judged, above: random, by: 5}
  - {text: Shift against random on the mixed pool, arm: shift, above: random}
  - {text: The best mix beats GRPO, arm: mix_9, above: grpo, by: 0}
  - {text: The best mix beats baselines/grpo.py, arm: mix_9, above: grpo_file, by: 0}
  - {text: The best mix against pure self-distillation, arm: mix_9, above: action_obs}

correlation:
  scores: [selected_utility, selected_shift, selected_contrast]
  over:
    eight kinds: [action_obs, mismatched, action, padded, summary, skill, checklist, other_domain]
    the four passcode conditions: [key_only, trajectory_key, trajectory_decoy, mismatched_key]
    all twelve: [action_obs, mismatched, action, padded, summary, skill, checklist, other_domain,
                 key_only, trajectory_key, trajectory_decoy, mismatched_key]
