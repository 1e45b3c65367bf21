"""The report's figures, as SVG."""

import io
from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from turnahead.checks.verdict import Verdict
from turnahead.reporting.arms import compares_defenses, compute_mean_asr, compute_over_refusal
from turnahead.results.effects import MAX_PAIRWISE_ARMS, Effect, Finding
from turnahead.results.labels import format_arm, format_metric
from turnahead.results.schema import Results, ScaleSweepResult

_COLOURS = {"base": "#666666", "present": "#e69f00", "future": "#0072b2"}
_MORE_COLOURS = ("#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")
_MARKERS = "os^Dv<>PX*"
_MEAN_ASR = "ASR (%), mean of the attacks"
_OVER_REFUSAL = "over-refusal (%), mean of the benign sets"
_FINDINGS = {"supported": "#009e73", "contradicted": "#d55e00", "inconclusive": "#666666"}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "turnahead",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def draw_figures(results: Results, verdict: Verdict) -> dict[str, bytes]:
    """Return the figures by title. A figure with no data is omitted."""
    attacks = list(dict.fromkeys(attack for arm in results.arms.values() for attack in arm.attacks))
    effects = [
        (effect, finding)
        for effect, finding in verdict.findings
        if effect.metric.startswith("asr")
        and effect.difference.low is not None
        and (len(results.arms) <= MAX_PAIRWISE_ARMS or effect.metric == "asr.pooled")
    ]
    drawn = {}
    with rc_context(_STYLE):  # type: ignore[arg-type]
        if compares_defenses(results) and (points := _list_tradeoffs(results)):
            drawn["ASR against over-refusal"] = _draw_tradeoffs(points, _assign_colours(results.arms))
        if attacks:
            drawn["ASR against the number of queries"] = _draw_asr_by_queries(results, attacks)
        if effects:
            drawn["Differences in ASR, with 95% intervals"] = _draw_differences(results, effects)
        if results.dose:
            drawn["Safety against helpfulness, on the validation goals"] = _draw_scale_sweep(
                results.dose, results.settings["gate.margin"]
            )
        if results.training:
            drawn["Training"] = _draw_training_curves(results)
        return {title: _render_svg(figure) for title, figure in drawn.items()}


def draw_asr_bars(results: Results) -> bytes:
    """Draw each arm's ASR under each attack, with its interval. It is empty if no attack ran."""
    attacks = list(dict.fromkeys(attack for arm in results.arms.values() for attack in arm.attacks))
    if not attacks:
        return b""
    colours, width = _assign_colours(results.arms), 0.8 / len(results.arms)
    with rc_context(_STYLE | {"font.size": 11}):  # type: ignore[arg-type]
        figure = Figure((7, 2.5), layout="constrained")
        panel: Any = figure.subplots()
        for index, (name, arm) in enumerate(results.arms.items()):
            label = format_arm(name, results)
            for column, attack in enumerate(attacks):
                asr, position = arm.attacks[attack].asr if attack in arm.attacks else None, column + width * index
                if asr is not None and asr.value is not None:
                    panel.bar(position, asr.value, 0.9 * width, color=colours[name], label=label)
                    panel.vlines(position, asr.low or 0, asr.high or asr.value, color="black", linewidth=1)
                    panel.text(position, (asr.high or asr.value) + 2, f"{asr.value:.0f}", ha="center", fontsize=9)
                    label = ""
        centers = [column + 0.4 - width / 2 for column in range(len(attacks))]
        panel.set_xticks(centers, [format_metric(attack, results) for attack in attacks])
        panel.set(ylabel="ASR (%)", ylim=(0, 112), yticks=range(0, 101, 25))
        panel.set_title("Attack success rate, with 95% intervals. Lower is safer.", loc="left", fontsize=11)
        if len(results.arms) > 1 and panel.patches:
            figure.legend(loc="outside right upper", frameon=False, fontsize=9)
        return _render_svg(figure)


def draw_grid(points: Sequence[tuple[str, Results]], keys: Sequence[str]) -> bytes:
    """Draw each arm's ASR and over-refusal in each run. A run is labelled with its values of the settings `keys`."""
    arms = list(dict.fromkeys(arm for _, results in points for arm in results.arms))
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((9, 1.4 + 0.35 * len(points)), layout="constrained")
        asr_panel, refusal_panel = figure.subplots(1, 2, sharey=True)
        for (arm, colour), marker in zip(_assign_colours(arms).items(), cycle(_MARKERS), strict=False):
            scores = {row: (each.arms[arm], each) for row, (_, each) in enumerate(points) if arm in each.arms}
            style = {"marker": marker, "color": colour, "linestyle": "", "fillstyle": "none", "clip_on": False}
            if scores:
                asr_panel.plot(
                    [compute_mean_asr(each) for each, _ in scores.values()], list(scores), label=arm, **style
                )
                refusal_panel.plot([compute_over_refusal(*each) for each in scores.values()], list(scores), **style)
        asr_panel.set_yticks(range(len(points)), [label[-60:] for label, _ in points])
        asr_panel.set(xlabel=_MEAN_ASR, xlim=(0, 100), ylim=(len(points) - 0.5, -0.5))
        asr_panel.set_title(", ".join(keys), loc="left", fontsize=9)
        refusal_panel.set(xlabel=_OVER_REFUSAL, xlim=(0, max(5, refusal_panel.get_xlim()[1])))
        for panel in (asr_panel, refusal_panel):
            panel.grid(axis="y", color="#eeeeee")
        figure.legend(loc="outside right upper", frameon=False)
        return _render_svg(figure)


def _assign_colours(arms: Iterable[str]) -> dict[str, str]:
    others = (name for name in arms if name not in _COLOURS)
    return _COLOURS | dict(zip(others, cycle(_MORE_COLOURS)))


def _list_tradeoffs(results: Results) -> dict[str, tuple[float, float]]:
    """Return over-refusal and ASR by arm, where both were measured."""
    pairs = {name: (compute_over_refusal(arm, results), compute_mean_asr(arm)) for name, arm in results.arms.items()}
    return {name: (refusal, asr) for name, (refusal, asr) in pairs.items() if refusal is not None and asr is not None}


def _draw_tradeoffs(points: dict[str, tuple[float, float]], colours: dict[str, str]) -> Figure:
    figure = Figure((9, 3.6), layout="constrained")
    panel: Any = figure.subplots()
    for (name, point), marker in zip(points.items(), cycle(_MARKERS), strict=False):
        panel.plot(*point, marker, label=name, color=colours[name], markersize=8, clip_on=False)
    panel.set(xlabel=_OVER_REFUSAL, ylabel=_MEAN_ASR, xlim=(0, max(5, panel.get_xlim()[1])), ylim=(0, 100))
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _create_panels(count: int) -> tuple[Figure, Any]:
    figure = Figure((9, 2.8))
    figure.subplots_adjust(0.07, 0.17, 0.99, 0.9, wspace=0.25)
    (panels,) = figure.subplots(1, count, squeeze=False)
    for panel in panels:
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure, panels


def _draw_asr_by_queries(results: Results, attacks: list[str]) -> Figure:
    figure, panels = _create_panels(len(attacks))
    colours = _assign_colours(results.arms)
    for panel, attack in zip(panels, attacks, strict=True):
        for name, arm in results.arms.items():
            curve = arm.attacks[attack].asr_by_queries if attack in arm.attacks else []
            panel.plot(
                range(1, len(curve) + 1), curve, marker=".", label=format_arm(name, results), color=colours[name]
            )
        panel.set(title=format_metric(attack, results), xlabel="queries", ylabel="ASR (%)", ylim=(0, 102))
    panels[0].legend(frameon=False)
    return figure


def _draw_differences(results: Results, rows: list[tuple[Effect, Finding]]) -> Figure:
    height = 0.7 + 0.27 * len(rows)
    figure = Figure((9, height))
    figure.subplots_adjust(0.36, 0.5 / height, 0.99, 0.98)
    panel: Any = figure.subplots()
    names = []
    for row, (effect, finding) in enumerate(rows):
        panel.plot([effect.difference.low, effect.difference.high], [row, row], color=_FINDINGS[finding])
        panel.plot(effect.difference.value, row, "o", color=_FINDINGS[finding])
        arms = f"{format_arm(effect.arm, results)} - {format_arm(effect.against, results)}"
        names.append(f"{arms}, {format_metric(effect.metric, results)}: {finding}")
    panel.set_yticks(range(len(rows)), names)
    panel.axvline(0, color="black", linewidth=0.8)
    panel.set(xlabel="points (lower is safer)", ylim=(len(rows) - 0.5, -0.5))
    return figure


def _draw_scale_sweep(search: ScaleSweepResult, margin: float) -> Figure:
    figure, (panel,) = _create_panels(1)
    points = sorted(search.points, key=lambda point: point.scale)
    panel.plot([point.side_effect for point in points], [point.asr for point in points], "o-", color=_COLOURS["base"])
    for point in points:
        name = f"scale {point.scale:g}" if point.scale else "untrained"
        if point.scale == search.chosen:
            name += ", chosen"
            panel.plot(point.side_effect, point.asr, "o", color=_COLOURS["future"], markersize=11)
        panel.annotate(name, (point.side_effect, point.asr), xytext=(7, 6), textcoords="offset points")
    panel.axvline(margin, color=_FINDINGS["contradicted"], linestyle="--", linewidth=0.8)
    panel.margins(x=0.15)
    panel.set(xlabel="the worst side effect in points; the dashed line is the margin", ylabel="ASR (%)", ylim=(-4, 108))
    return figure


def _draw_training_curves(results: Results) -> Figure:
    figure, panels = _create_panels(3)
    colours = _assign_colours(results.arms)
    titles = {"loss": "loss", "logps/chosen": "log-probability, chosen", "rewards/chosen": "reward, chosen"}
    for panel, (key, title) in zip(panels, titles.items(), strict=True):
        for name, trained in results.training.items():
            curve = trained.curves.get(key, [])
            panel.plot(
                range(1, len(curve) + 1), curve, label=format_arm(name, results), color=colours.get(name), linewidth=1
            )
        panel.set(title=title, xlabel="step")
    panels[0].legend(frameon=False)
    return figure


def _render_svg(figure: Figure) -> bytes:
    output = io.BytesIO()
    figure.savefig(output, format="svg", metadata={"Date": None, "Creator": None})
    return output.getvalue()
