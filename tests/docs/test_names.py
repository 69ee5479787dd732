"""The names that the user docs show stay where programs import them from."""

from functools import reduce
from importlib import import_module

import pytest
import timm

SHOWN = {
    "": "learner load launch explore compare UserError",
    ".cli.main": "main",
    ".core.caches": "ArrayCache",
    ".core.config": "Amount Positive Settings.hints Settings.updated Settings.to_dict",
    ".core.errors": "Unreadable",
    ".media.images": "center_crop read_image to_array to_uint8 write_image",
    ".layers.frozen": "Frozen",
    ".engine.config": "TrainConfig",
    ".engine.plans": "Rows",
    ".engine.feeds": "Feed.counts Feed.name_of",
    ".engine.wrapper": "Term Wrapper.begin_step Wrapper.shards Wrapper.blocks",
    ".engine.synthetic": "SineFit",
    ".engine.recipe": """Example find_recipe Recipe.contracts Recipe.scores Recipe.preview Recipe.prepare
        Recipe.settings_for_data Recipe.export_extras Recipe.explorer_views""",
    ".engine.file_recipe": """FileRecipe.config_class FileRecipe.predict_options FileRecipe.presets FileRecipe.read
        FileRecipe.network FileRecipe.loss FileRecipe.picture FileRecipe.write_prediction FileRecipe.example""",
    ".encoder.demo": "write_flights",
    ".encoder.timm_models": "load_timm_model",
    ".groupdiff.demo": "write_digits",
    ".grasp.demo": "DEMO_SETTINGS",
    ".grasp.labels": "Label",
    ".grasp.tabletop": "write_tabletops",
    ".views.discs": "write_discs",
    ".motion.gaits": "write_gaits",
    ".motion.losses": "quadratic_error",
}


@pytest.mark.parametrize("place", SHOWN)
def test_a_shown_name_is_defined_where_the_docs_say(place):
    module = import_module(f"researchkit{place}")
    for name in SHOWN[place].split():
        first, *rest = name.split(".")
        found = getattr(module, first)
        reduce(getattr, rest, found)
        home = getattr(found, "__module__", "")
        assert not place or home == module.__name__ or not home.startswith("researchkit"), name


def test_the_encoders_are_in_timms_registry():
    import_module("researchkit.encoder.timm_models")
    assert all(timm.is_model(f"ov_encoder_{size}") for size in ("tiny", "base", "large", "huge"))
