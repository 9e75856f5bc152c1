import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import qwix
import yaml

from quantization import recipes
from quantization.rules import DENSE_OPS, GROUPED_OPS, Rule
from quantization.tensor import Activations
from weight_mapping.errors import ConfigError

FIXTURE = Path(__file__).parent / "fixtures" / "recipe-v1.yaml"
EXPECTED = (
    Rule(module_path="lm_head"),
    Rule(op_names=("ragged_dot",), weight_qtype="int4", tile_size=32, weight_calibration_method="minmax"),
    Rule(module_path="layers/.*", weight_qtype="float8_e4m3fn", act_qtype="float8_e4m3fn"),
)


def from_text(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "recipe"
    path.write_bytes(text.encode(encoding))
    return recipes.resolve(path)


def test_version_one_stays_readable():
    assert recipes.resolve(str(FIXTURE)) == recipes.Recipe(EXPECTED, "example")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    assert from_text(tmp_path, FIXTURE.read_text().replace("\n", "\r\n"), encoding).rules == EXPECTED


def test_json_with_tabs_and_a_bare_list(tmp_path):
    rules = yaml.safe_load(FIXTURE.read_text())["rules"]
    assert from_text(tmp_path, json.dumps(rules, indent="\t")).rules == EXPECTED


def test_the_layout_of_tpu_inference(tmp_path):
    text = """
    qwix:
      use_abstract_model: true
      scale_dtype: bfloat16
      rules:
        - &base {module_path: '.*attn.*', weight_qtype: int8}
        - {<<: *base, module_path: '.*', act_qtype: int8}
    """
    recipe = from_text(tmp_path, text)
    assert [(rule.module_path, rule.weight_qtype, rule.act_qtype) for rule in recipe.rules] == [
        (".*attn.*", "int8", None),
        (".*", "int8", "int8"),
    ]
    assert recipe.scale_dtype == "bfloat16"


def test_qwix_rules_with_dtypes():
    rule = qwix.QuantizationRule(weight_qtype=jnp.int4, act_qtype=np.dtype("int8"), op_names=["einsum"])
    expected = Rule(weight_qtype="int4", act_qtype="int8", op_names=("einsum",))
    assert recipes.resolve([rule]).rules == (expected,)


@pytest.mark.parametrize("name", [*recipes.NAMED, "int4-w4a8:g32", "fp4-moe-fp8-attention:g64"])
def test_a_recipe_survives_as_text(name):
    recipe = recipes.resolve(name)
    assert recipes.resolve(json.loads(json.dumps(recipe.to_dict()))) == recipe


@pytest.mark.parametrize(
    ("tile", "inputs", "group"),
    [
        (128, 2560, 128),
        (128, 960, 64),
        (256, 2880, 64),
        (128, 48, 16),
        (128, 40, 40),
        (8, 40, 8),
        (0.25, 64, 16),
    ],
)
def test_a_group_is_halved_until_it_divides(tile, inputs, group):
    rule = Rule(weight_qtype="int4", act_qtype="int8", tile_size=tile)
    assert rule.scheme(inputs).group == group
    assert rule.activations(inputs) == Activations("int8", None if group == inputs else group)


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("layers/1/mlp/up_proj", True),
        (r"layers\.1\..*", True),
        (r"model\.layers\.\d+\.mlp\..*", True),
        ("model/layers/1/.*", True),
        ("(?!layers/1/).*", False),
        ("up_proj", False),
    ],
)
def test_paths_match_whole_in_either_spelling(pattern, matches):
    assert Rule(module_path=pattern).matches("layers.1.mlp.up_proj", DENSE_OPS) == matches


def test_op_names_tell_experts_from_dense_layers():
    rule = Rule(op_names=("ragged_dot",))
    assert rule.matches("x", GROUPED_OPS)
    assert not rule.matches("x", DENSE_OPS)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("int8-w8a", "did you mean int8-w8a8"),
        ("absent.yaml", "neither a file nor a known name"),
        ("x" * 5000, "neither a file nor a known name"),
        ("~no-such-user/recipe.yaml", "neither a file nor a known name"),
        ({"version": 0, "rules": []}, "this release reads 1.$"),
        ("int4:32", "as in int4:g32"),
        ("int4:g0", "group size"),
        ("mxfp4-moe:g64", "groups of 32"),
        ([], "one or more rules"),
        (7, "one or more rules"),
        (["int8"], "in rule 1, it must be"),
        ([qwix.LoraRule(rank=2, alpha=1.0)], "LoraRule"),
        ({"version": 2, "rules": []}, "upgrade"),
        ({"rule": []}, "did you mean rules"),
        ([{"weight_dtype": "int8"}], "did you mean weight_qtype"),
        ([{"weight_qtype": "nf4"}], "nf4"),
        ([{"weight_qtype": "int8", "act_qtype": "int4"}], "act_qtype 'int4'"),
        ([{"act_qtype": "int8"}], "without weight_qtype"),
        ([{"weight_qtype": "int8", "act_static_scale": True}], "act_static_scale"),
        ([{"weight_qtype": "int8", "act_batch_axes": [1]}], "act_batch_axes"),
        ([{"weight_qtype": "int8", "act_calibration_method": "minmax"}], "act_calibration_method"),
        ([{"weight_qtype": "int8", "weight_calibration_method": "rms"}], "rms,k"),
        ([{"weight_qtype": "mxfp4", "weight_calibration_method": "minmax"}], "zero points"),
        ([{"weight_qtype": "int8", "tile_size": 32.0}], "tile_size"),
        ([{"weight_qtype": "int8", "op_names": ["conv"]}], "op_names"),
        ([{"module_path": "*"}], "not a regular expression"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_recipe_names_its_fault(source, message):
    with pytest.raises(ConfigError, match=message):
        recipes.resolve(source)


ALIASES = "- &a0 [x]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))
MERGES = "- &a0 {x: 1}\n" + "".join(f"- &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "one or more rules"),
        ("rules: [", "neither YAML nor JSON"),
        ("- weight_qtype: int8\n  weight_qtype: int4", "twice"),
        ('[{"tile_size": 1, "tile_size": 2}]', "twice"),
        ("- !!python/name:os.getcwd", "neither YAML nor JSON"),
        ("[" * 100_000, "nests deeper"),
        ("#" * 300_000, "larger than"),
        (ALIASES, "in rule 1"),
        (MERGES, "unknown field 'x'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_quickly(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        from_text(tmp_path, text)


def test_damaged_files_give_a_recipe_or_a_clear_error(tmp_path):
    rng, text = np.random.default_rng(0), FIXTURE.read_text()
    scraps = ["", "-", ":", "[", "{", "\n", "'", "*", "null", "1e9", "[1]", "{a: b}", "? [a]", "\0", "true"]
    refused = 0
    for _ in range(300):
        start = rng.integers(len(text))
        try:
            recipe = from_text(tmp_path, text[:start] + rng.choice(scraps) + text[start + rng.integers(12) :])
            assert recipes.resolve(recipe.to_dict()) == recipe
        except ConfigError:
            refused += 1
    assert 100 < refused < 300
