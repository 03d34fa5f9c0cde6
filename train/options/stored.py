"""Settings as earlier releases stored them, in a run's config.toml and in a plan's ledger."""

from typing import Any

# Flags that are gone, each with what to do instead.
REMOVED = {
    "fit": "Leave it out: whatever you do not give is now worked out.",
    "min_updates": "Leave it out. To set the size of an update yourself, give batch_size and accumulation_steps.",
}
# Up to 0.1.0, a ledger held a built-in recipe's values instead of its name.
RECIPES_AS_STORED: dict[str, dict[str, Any]] = {
    "fast": {
        "optimizer": "muon",
        "beta1": 0.8,
        "schedule": "flat",
        "decay_fraction": 0.6,
        "final_lr_fraction": 0.02,
        "zero_init": True,
    },
    "minimind": {"fit_to_data": False},
}
# What a run of 0.1.0 had, where its config.toml is silent because the flag did not exist yet.
AS_IN_FIRST_RELEASE: dict[str, Any] = {"fit_to_data": False}


def upgraded(config: dict[str, Any]) -> dict[str, Any]:
    """A run's config.toml, as today's flags spell the same run."""
    if "min_updates" not in config:  # Every run of 0.1.0 wrote it, and no later one does.
        return config
    return AS_IN_FIRST_RELEASE | {name: value for name, value in config.items() if name not in REMOVED}


def with_recipes_named(stored: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """A step's `stored` settings, as today's ledger would hold them. `now` are those that the step has today."""
    settings = {name: value for name, value in stored.items() if name not in REMOVED}
    names = now.get("config", [])
    if "config" in stored or len(names) != 1 or names[0] not in RECIPES_AS_STORED:
        return settings
    recipe = RECIPES_AS_STORED[names[0]]
    if not stored.keys() >= recipe.keys() - {"zero_init"}:  # That one was only for some stages.
        return settings
    spelled_out = {name for name in recipe if name not in now and stored.get(name) == recipe[name]}
    return {name: value for name, value in settings.items() if name not in spelled_out} | {"config": names}
