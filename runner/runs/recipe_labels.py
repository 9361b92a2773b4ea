"""Name a run's recipe for tables and plots."""


def recipe_label(overrides: list[str]) -> str | None:
    """Name a recipe by the overrides that chose it, as in `int4 quantize.bits=3`."""
    words = []
    has_preset = False
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if key == "optimization":
            has_preset = True
            words.append(value)
        elif key.startswith("optimization."):
            words.append(f"{short_recipe_key(key)}={value}")
    if not has_preset:
        return None
    return " ".join(words)


def short_recipe_key(key: str) -> str:
    """Drop the parts of an `optimization.` key that only say which table holds the rule."""
    key = key.removeprefix("optimization.")
    for table in ("global_config.", "module_name_configs.", "module_type_configs."):
        key = key.removeprefix(table)
    return key
