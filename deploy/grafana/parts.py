"""The kinds of panel, variable and query that the dashboards are made of."""

from collections.abc import Mapping, Sequence
from typing import Any

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    prometheus,
    stat,
    statetimeline,
    table,
    timeseries,
)
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")
TAG = "servedby"

FULL, HALF, THIRD, QUARTER = 24, 12, 8, 6

# A state's name and colour, from best to worst. Its position is the number that stands for it in a query.
States = Mapping[str, str]


def board(name: str, title: str, since: str, panels: Sequence[Any]) -> dashboard.Dashboard:
    siblings = dashboard.DashboardLink("Dashboards").type(models.DashboardLinkType.DASHBOARDS).tags([TAG])
    built = (
        dashboard.Dashboard(f"servedby / {title}")
        .uid(f"servedby-{name}")
        .tags([TAG])
        .time(f"now-{since}", "now")
        .refresh("1m")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(siblings.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(variable("job", "servedby_build_info"))
    )
    for position, panel in enumerate(panels, start=1):
        built.with_panel(panel.id(position))
    return built


def variable(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )


def annotation(name: str, expression: str, text: str) -> dashboard.AnnotationQuery:
    return _Annotation(text).name(name).datasource(SOURCE).icon_color("red").expr(expression)


class _Annotation(dashboard.AnnotationQuery):
    """The SDK lacks the fields in which the Prometheus data source takes an annotation's words."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text

    def build(self) -> Any:
        return super().build().to_json() | {"titleFormat": "{{target}}", "textFormat": self._text}


def graph(title: str, about: str, unit: str, queries: Mapping[str, str]) -> timeseries.Panel:
    """``queries`` maps each legend to its expression."""
    panel = _described(timeseries.Panel(), title, about, HALF, 8).unit(unit).min(0).fill_opacity(10)
    legend = common.VizLegendOptions().show_legend(True).placement(styles.LegendPlacement.BOTTOM)
    return panel.legend(legend).targets(_over_time(queries))


def bars(title: str, about: str, queries: Mapping[str, str]) -> timeseries.Panel:
    return (
        graph(title, about, "short", queries)
        .draw_style(styles.GraphDrawStyle.BARS)
        .stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL))
        .fill_opacity(80)
        .interval("1m")
        .max_data_points(100)
    )


def with_limit(panel: timeseries.Panel) -> timeseries.Panel:
    """Draw a line at 1, and keep it in sight."""
    line = common.GraphThresholdsStyleConfig().mode(styles.GraphTresholdsStyleMode.DASHED)
    return panel.thresholds(_red_from(1)).thresholds_style(line).axis_soft_max(1.1)


def number(title: str, about: str, expression: str, *, red_from: float | None = None) -> stat.Panel:
    return (
        _described(stat.Panel(), title, about, QUARTER, 4)
        .with_target(_query(expression).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(styles.BigValueGraphMode.NONE)
        .color_mode(styles.BigValueColorMode.VALUE if red_from else styles.BigValueColorMode.NONE)
        .thresholds(_red_from(red_from))
    )


def word(title: str, about: str, expression: str, label: str) -> stat.Panel:
    """Shows a label's value."""
    query = _query(expression).legend_format("{{" + label + "}}").instant()
    return number(title, about, expression).targets([query]).text_mode(styles.BigValueTextMode.NAME)


def timeline(title: str, about: str, legend: str, expression: str, states: States) -> statetimeline.Panel:
    """Each band is named as well as coloured."""
    names = {
        str(code): models.ValueMappingResult(text=state, color=colour, index=code)
        for code, (state, colour) in enumerate(states.items(), start=1)
    }
    return (
        _described(statetimeline.Panel(), title, about, HALF, 6)
        .targets(_over_time({legend: expression}))
        .mappings([models.ValueMap(options=names)])
        .color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("text"))
        .show_value(styles.VisibilityMode.AUTO)
        .merge_values(True)
    )


def listing(title: str, about: str, expression: str, columns: Mapping[str, str]) -> table.Panel:
    """``columns`` maps labels, or ``Value``, to headings. A target links to its own dashboard."""
    order = {
        "excludeByName": {name: True for name in ("Time", "Value") if name not in columns},
        "indexByName": {name: index for index, name in enumerate(columns)},
        "renameByName": dict(columns),
    }
    panel = (
        _described(table.Panel(), title, about, FULL, 7)
        .show_header(True)
        .with_target(_query(expression).instant().format(PromQueryFormat.TABLE))
        .with_transformation(models.DataTransformerConfig(id_val="organize", options=order))
    )
    if "target" not in columns:
        return panel

    url = (
        "/d/servedby-target?var-target=${__value.raw:percentencode}"
        "&${datasource:queryparam}&${job:queryparam}&${__url_time_range}"
    )
    link = models.DynamicConfigValue(id_val="links", value=[{"title": "Open this target", "url": url}])
    return panel.override_by_name(columns["target"], [link])


def _described(panel: Any, title: str, about: str, width: int, height: int) -> Any:
    return panel.title(title).description(about).datasource(SOURCE).span(width).height(height)


def _query(expression: str, position: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(expression).ref_id(chr(ord("A") + position))


def _over_time(queries: Mapping[str, str]) -> list[Any]:
    return [
        _query(expression, position).legend_format(legend).range()
        for position, (legend, expression) in enumerate(queries.items())
    ]


def _red_from(value: float | None) -> dashboard.ThresholdsConfig:
    steps = [models.Threshold(color="green"), *([models.Threshold(value, "red")] if value else [])]
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)
