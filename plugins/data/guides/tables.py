"""The guide for the rows of a table."""

import attrs

from runner.plugin_api import GuideRequest, InputGuide, first_few

from .texts import text_guide

_MAX_LISTED_COLUMNS = 12
_ENCODE = """\
columns = info["data"]["preprocessing"]["columns"]
sample = {{column["name"]: column.get("mean", "") for column in columns}}  # Yours: a row, by column
values = []
for column in columns:
    value = {value}
    if "categories" in column:
        category = " ".join(str(value).casefold().split())
        values += [category == known for known in column["categories"]]
    else:
        values.append((float(value) - column["mean"]) / column["std"])
inputs = {{{name!r}: np.array([values], np.float32)}}
"""


def table_guide(request: GuideRequest) -> InputGuide:
    recorded = request.info.preprocessing
    if "text" in recorded:
        guide = text_guide(request, pads_to_one_length=recorded.get("padding") != "batch")
        names = [recorded[key] for key in ("text", "second_text") if key in recorded]
        return attrs.evolve(guide, summary=f"The model reads {_listed(names)}. {guide.summary}")

    columns = recorded["columns"]
    summary = (
        f"The model reads {_listed([column['name'] for column in columns])}. A number becomes "
        "(value - mean) / std, and a category a 1 among 0s; model_info.json has the means, the "
        "deviations and the categories."
    )
    value = 'sample[column["name"]]'
    if all("fill" in column for column in columns):
        summary += " Leave a missing value out, and it is filled as in training."
        value = 'sample.get(column["name"], column["fill"])'
    code = _ENCODE.format(name=next(iter(request.example)), value=value)
    return InputGuide(summary=summary, code=code)


def _listed(names: list[str]) -> str:
    quoted = [f'"{name}"' for name in names]
    return f"the column(s) {first_few(quoted, _MAX_LISTED_COLUMNS)}"
