# python -m lab.reproduce ovcsd. Each `run` follows `python -m`, and $n is the world.
# Learning rates, and SDAR's weight, are each arm's best in ovcsd_tuning.yaml. Each arm has enough updates to pass the budget.
title: OVCSD in the lab
every_run: >
  --env_args '{"world": $n}' --seed $n --eval_every 10 --eval_samples 4 --save_every 0
budget: 6000

arms:
  grpo: {label: GRPO, repeats: 10, plot: true, run: baselines.grpo --updates 95 --lr 4e-4}
  sdar: {label: "SDAR, at its paper's weight", repeats: 10, run: baselines.sdar --updates 90 --lr 4e-4}
  sdar_tuned:
    {label: SDAR, repeats: 10, plot: true, run: baselines.sdar --max_env_steps 6000 --lr 4e-4 --distill_weight 1}
  ovcsd: {label: OVCSD, repeats: 10, plot: true, run: ovcsd --updates 70 --lr 8e-4}
  no_divergence:
    {label: without divergence, repeats: 5, plot: true, run: ovcsd --updates 70 --lr 4e-4 --without divergence}
  no_suffix:
    {label: without suffix, repeats: 5, plot: true, run: ovcsd --updates 70 --lr 8e-4 --without suffix}
  no_verification:
    {label: without verification, repeats: 5, plot: true, run: ovcsd --updates 80 --lr 8e-4 --without verification}
  random:
    {label: random anchors, repeats: 5, plot: true, run: ovcsd --updates 70 --lr 4e-4 --anchors random}
  # A lower rate alone lowers the average, so these arms are also run at OVCSD's rate.
  no_divergence_same_rate:
    {label: "without divergence, at OVCSD's rate", repeats: 5, run: ovcsd --updates 70 --lr 8e-4 --without divergence}
  random_same_rate:
    {label: "random anchors, at OVCSD's rate", repeats: 5, run: ovcsd --updates 70 --lr 8e-4 --anchors random}
  probe: {repeats: 10, run: lab.probe --trained $ovcsd --baseline $grpo}

claims:  # at each arm's best rate, but the ablations' averages, and any claim that says so, at OVCSD's
  - {text: OVCSD beats GRPO at equal steps, arm: ovcsd, above: grpo, by: 10}
  - {text: It reaches GRPO's success in half the steps (steps saved), arm: ovcsd, above: grpo, by: 50, measure: steps_saved}
  - {text: OVCSD against SDAR, arm: ovcsd, above: sdar_tuned}
  - {text: OVCSD against SDAR (average), arm: ovcsd, above: sdar_tuned, measure: average}
  - {text: What tuning its weight adds to SDAR, arm: sdar_tuned, above: sdar}
  - {text: What the divergence loss adds, arm: ovcsd, above: no_divergence}
  - {text: What the suffix loss adds, arm: ovcsd, above: no_suffix}
  - {text: What verification adds, arm: ovcsd, above: no_verification}
  - {text: Deepest anchors against random ones, arm: ovcsd, above: random}
  - {text: What the divergence loss adds (at one rate), arm: ovcsd, above: no_divergence_same_rate}
  - {text: Deepest anchors against random ones (at one rate), arm: ovcsd, above: random_same_rate}
  - {text: What the divergence loss adds (average), arm: ovcsd, above: no_divergence_same_rate, measure: average}
  - {text: What the suffix loss adds (average), arm: ovcsd, above: no_suffix, measure: average}
  - {text: What verification adds (average), arm: ovcsd, above: no_verification, measure: average}
  - {text: Deepest anchors against random ones (average), arm: ovcsd, above: random_same_rate, measure: average}

figures:
  ovcsd.success_with_skills: Untrained success with skills
  ovcsd.success_without_skills: Untrained success without
  ovcsd.privileged_share: The teacher's share of the steps rolled out
  ovcsd.replayed_share: The replayed share of all steps
  probe.untrained_divergence: Untrained probability of the teacher's action, at divergences
  probe.untrained_elsewhere: The same, at the teacher's other steps
  probe.trained_divergence: Its rise under OVCSD, at divergences
  probe.trained_elsewhere: Its rise under OVCSD, elsewhere
  probe.baseline_divergence: Its rise under GRPO, at divergences
  probe.baseline_elsewhere: Its rise under GRPO, elsewhere
  probe.over_elsewhere: OVCSD's rise at divergences, less that elsewhere
  probe.over_baseline: OVCSD's rise at divergences, less GRPO's
