"""The style sheet of report.html. Its colours are Okabe and Ito's, which the colour-blind can tell apart."""

STYLE = """
:root { color-scheme: light dark; --page: #fff; --ink: #1b1f24; --soft: #565f69; --line: #d8dde3; --panel: #f4f6f8;
  --up: 86 180 233; --down: 230 159 0; --deepest: 1; --first: #0072b2 }
@media (prefers-color-scheme: dark) {
  :root { --page: #14171b; --ink: #f0f2f5; --soft: #a4adb8; --line: #363c44; --panel: #1d2127;
    --up: 0 114 178; --down: 190 84 0; --deepest: .95; --first: #56b4e9 } }
body { max-width: 1080px; margin: 0 auto; padding: 8px 20px 40px; background: var(--page); color: var(--ink);
  font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 16px 0 4px }
h2 { font-size: 19px; margin: 28px 0 10px; border-bottom: 1px solid var(--line) }
h3 { font-size: 16px; margin: 20px 0 4px }
h4 { font-size: 13px; margin: 0 0 4px }
p { margin: 4px 0 }
nav a { margin-right: 16px; color: var(--first) }
.note, small { color: var(--soft); font-size: 13px }
pre, code { font: 13px/1.6 ui-monospace, monospace }
pre { margin: 0; white-space: pre-wrap }
pre.scroll { white-space: pre; line-height: 1.3; padding: 10px; background: var(--panel) }
.scroll { overflow: auto; max-height: 900px }
table { border-collapse: collapse; margin: 6px 0; font-size: 14px; overflow-wrap: break-word }
th, td { padding: 3px 18px 3px 0; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top }
th { position: sticky; top: 0; background: var(--page) }
td { white-space: pre-wrap; max-width: 640px }
.n { text-align: right; font-variant-numeric: tabular-nums }

.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 0 16px }
figure { margin: 8px 0 }
figcaption { display: flex; flex-wrap: wrap; gap: 0 14px; font-size: 13px }
figcaption i { display: inline-block; width: 16px; margin: 0 5px 3px 0; border-top: 3px solid }
figcaption i.event { width: 0; height: 13px; margin-bottom: -2px; border: 0; border-left: 2px dashed var(--soft) }
figcaption b:empty { display: none }
svg { display: block; width: 100% }
svg text { fill: var(--soft); font-size: 12px }
.grid { stroke: var(--line) }
.event { stroke: var(--soft); stroke-width: 1.5; stroke-dasharray: 4 3 }
polyline { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linejoin: round }
polygon { fill: currentColor; opacity: .18 }
circle { fill: currentColor }
.dashed { stroke-dasharray: 6 4; border-top-style: dotted }
.c0 { color: var(--first) } .c1 { color: #d55e00 } .c2 { color: #009e73 }
.c3 { color: #cc79a7 } .c4 { color: #e69f00 } .c5 { color: var(--ink) }

.episode { margin: 10px 0; border: 1px solid var(--line); border-radius: 6px }
details { margin: 6px 0 }
summary { padding: 6px 10px; background: var(--panel); border-radius: 6px; cursor: pointer; font-size: 14px }
.sides { display: grid; grid-template-columns: minmax(0, 1fr) minmax(0, 2fr) }
.sides > * { padding: 10px; max-height: 640px; overflow: auto }
aside { border-right: 1px solid var(--line) }
@media (max-width: 700px) { .sides { display: block } aside { border-right: 0; border-bottom: 1px solid var(--line) } }
.seen { color: var(--soft); margin-left: 30px }
.turn { display: flex; align-items: baseline; gap: 6px; margin: 3px 0 }
.turn small { flex: none; min-width: 24px; text-align: right }
.reply { min-width: 0; font-weight: 600 }
.reply span { padding: 1px 0; box-shadow: inset -1px 0 var(--page) }
.reply span:hover { outline: 1px solid var(--ink) }
.reply span:empty::before { content: "▫" }
.reply i::before { content: "↵"; font-style: normal }
.tag { flex: none; padding: 0 7px; border: 1px solid var(--soft); border-radius: 9px; font-size: 12px }
.legend { font-size: 13px }
.legend span { display: inline-block; padding: 1px 8px }
.u1, .u2, .u3, .u4 { background: rgb(var(--up) / var(--depth)) }
.d1, .d2, .d3, .d4 { background: rgb(var(--down) / var(--depth)) }
.u1, .d1 { --depth: .2 } .u2, .d2 { --depth: .42 } .u3, .d3 { --depth: .68 } .u4, .d4 { --depth: var(--deepest) }
"""
