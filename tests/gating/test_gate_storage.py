"""save_gates and load_gates."""

import json
import tempfile
import warnings
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import huggingface_hub
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from congater_audio import InputError, gate_parameters, load_gates, save_gates, unwrap, wrap_transformer
from congater_audio.wrapper.controller import Controller, Purpose
from congater_audio.wrapper.controls import controller_of
from tests.gating.zoo import WIDTH, ZOO, attributes_of, bare, build, gated, randomise, run, snapshot

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=20)
no_warning = pytest.mark.filterwarnings("error:.*(never trained|another task head)")


@pytest.fixture
def folder(tmp_path):
    model = gated("vit")
    model.set_omega(device=0.6)
    model.save_gates(tmp_path)
    return tmp_path


def edit(folder, *changes):
    config = json.loads((folder / "gates.json").read_text())
    for (*parents, key), value in changes:
        reduce(getitem, parents, config)[key] = value
    (folder / "gates.json").write_text(json.dumps(config))


def assert_refused(model, source, message, **options):
    before = snapshot(model)
    with pytest.raises(InputError, match=message):
        load_gates(model, source, **options)
    assert snapshot(model) == before


@no_warning
@pytest.mark.parametrize("name", ZOO)
def test_every_architecture_comes_back_as_it_was_saved(name, tmp_path):
    model, fresh = gated(name), bare(name)
    model.set_omega(device=0.6, place=1)
    with model.use_omega(device=0):
        model.save_gates(tmp_path / "new")
    assert load_gates(fresh, tmp_path / "new") is fresh
    assert fresh.get_omega() == {"device": 0.6, "place": 1}
    assert torch.equal(run(fresh, name), run(model, name))


@seeded
@given(
    omega=st.dictionaries(
        st.text('ab.%/ é日"', min_size=1, max_size=6).filter(str.strip), st.floats(0, 1), min_size=1, max_size=3
    ),
    blocks=st.sampled_from([None, [0], [-1], ["norm", "blocks.0"]]),
    head=st.sampled_from([None, "fc_norm"]),
    rank=st.none() | st.integers(1, WIDTH),
    normalize=st.booleans(),
    reads=st.sampled_from(["output", "input"]),
)
def test_any_domains_and_options_survive_a_round_trip(omega, **options):
    model = wrap_transformer(bare("vit"), list(omega), **options)
    randomise(gate_parameters(model))
    model.set_omega(omega)
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        save_gates(model, first)
        loaded = load_gates(bare("vit"), first)
        loaded.save_gates(second)
        assert all(file.read_bytes() == Path(second, file.name).read_bytes() for file in Path(first).iterdir())
    assert loaded.get_omega() == omega
    assert torch.equal(run(loaded, "vit"), run(model, "vit"))


def test_untrained_gates_take_no_room_and_come_back_untrained(tmp_path):
    model = wrap_transformer(bare("vit"), ["device", "place"], init_bias=1)
    randomise(model.gate_parameters("place"))
    model.save_gates(tmp_path)
    assert len(load_file(tmp_path / "gates.safetensors")) == len(model.gate_parameters("place"))
    loaded = load_gates(bare("vit"), tmp_path)
    assert all(map(torch.equal, loaded.gate_parameters(), model.gate_parameters()))
    with pytest.warns(UserWarning, match="'device' were never trained"):
        loaded.set_omega(device=1)


def test_the_files_of_format_version_three(folder):
    config = json.loads((folder / "gates.json").read_text())
    assert sorted(file.name for file in folder.iterdir()) == ["gates.json", "gates.safetensors"]
    assert config["format_version"] == 3
    assert config["dials"]["device"] == {"role": "erasing", "place": "embedding"}
    assert set(config) >= {"domains", "omega", "options", "blocks", "gates", "statistics", "split", "head", "backbone"}
    names = {f"gates.{number}.{part}" for number in range(4) for part in ("weight", "bias")}
    assert set(load_file(folder / "gates.safetensors")) == names


@no_warning
@pytest.mark.parametrize("name", ["vit", "wav2vec2"])
@pytest.mark.parametrize(
    ("saved", "loaded"),
    [(torch.float32, torch.bfloat16), (torch.float16, torch.float64), (torch.bfloat16, torch.float16)],
)
def test_the_fingerprint_survives_a_cast(name, saved, loaded, tmp_path):
    model = gated(name).to(saved)
    model.save_gates(tmp_path)
    restored = load_gates(bare(name).to(loaded), tmp_path)
    assert all(map(torch.equal, (weight.float() for weight in restored.gate_parameters()), model.gate_parameters()))


@no_warning
@pytest.mark.parametrize("name", ["vit", "wav2vec2"])
def test_a_trained_head_travels_with_the_gates(name, tmp_path):
    model = gated(name)
    randomise(p for key, p in model.named_parameters() if key.startswith(("head", "classifier", "projector")))
    model.save_gates(tmp_path / "first")
    load_gates(bare(name), tmp_path / "first").save_gates(tmp_path / "second")
    assert torch.equal(run(load_gates(bare(name), tmp_path / "second"), name), run(model, name))


def test_another_head_warns_or_is_refused_if_the_stored_one_does_not_fit(folder):
    other = bare("vit")
    other.reset_classifier(2)
    gated("vit").save_gates(folder / "with-head", head=True)
    assert_refused(other, folder / "with-head", "same head and classes")
    with pytest.warns(UserWarning, match="another task head"):
        load_gates(other, folder)


def test_another_backbone_is_refused_unless_allowed(folder):
    rescaled = bare("vit")
    rescaled.blocks[0].mlp.fc1.weight.data *= 1.5
    for other in (build("vit", seed=1), rescaled, bare("ast")):
        assert_refused(other, folder, "another backbone.*check_backbone=False")
    with warnings.catch_warnings(action="error"):
        assert load_gates(build("vit", seed=1), folder, check_backbone=False).get_omega()["device"] == 0.6


def test_gates_that_cannot_fit_are_refused_even_when_allowed(folder):
    assert_refused(build("ast", num_hidden_layers=1), folder, "has 1 blocks", check_backbone=False)
    assert_refused(build("ast", hidden_size=8), folder, "16 wide", check_backbone=False)


KNOWN_CLIPS = [{"path": path, "split": "train"} for path in ("=1+1.wav", "'-a.wav", "'b.wav", ' é,\n"c".wav')]


def fitted():
    model = gated("vit")
    controller = controller_of(model)
    controller.purposes["place"] = Purpose("adapted", "frames")
    controller.statistics = {"class.means": torch.arange(6.0, dtype=torch.float64).view(2, 3).T}
    controller.known_clips = KNOWN_CLIPS
    return model


def test_purposes_statistics_and_known_clips_come_back(tmp_path):
    fitted().save_gates(tmp_path)
    loaded = controller_of(load_gates(bare("vit"), tmp_path))
    assert loaded.purposes == {"device": Purpose("erasing", "embedding"), "place": Purpose("adapted", "frames")}
    torch.testing.assert_close(loaded.statistics, controller_of(fitted()).statistics, atol=0, rtol=0)
    assert loaded.known_clips == KNOWN_CLIPS
    assert "\n'=1+1.wav" in (tmp_path / "split.csv").read_text("utf-8")


@pytest.mark.parametrize("file", ["statistics.safetensors", "split.csv"])
def test_a_fits_file_is_missed_by_name_and_goes_with_its_gates(tmp_path, file):
    fitted().save_gates(tmp_path)
    gated("vit").save_gates(tmp_path)
    assert not (tmp_path / file).exists()
    fitted().save_gates(tmp_path)
    (tmp_path / file).unlink()
    assert_refused(bare("vit"), tmp_path, f"{file} is missing")


def test_a_users_own_split_csv_beside_the_gates_is_never_lost(folder):
    (folder / "split.csv").write_text("path,label,split")
    gated("vit").save_gates(folder)
    with pytest.raises(InputError, match=r"split\.csv is no earlier output"):
        fitted().save_gates(folder)
    assert (folder / "split.csv").read_text() == "path,label,split"


def test_a_wrapped_model_is_refused(folder):
    assert_refused(gated("vit"), folder, "already wrapped")


@pytest.mark.parametrize("file", ["gates.json", "gates.safetensors"])
def test_a_truncated_or_missing_file_is_named(folder, file):
    content = (folder / file).read_bytes()
    for length in (0, 20, len(content) - 10):
        (folder / file).write_bytes(content[:length])
        assert_refused(bare("vit"), folder, f"{file} is truncated")
    (folder / file).unlink()
    assert_refused(bare("vit"), folder, file)


def test_a_newer_format_is_refused(folder):
    edit(folder, (["format_version"], 4))
    assert_refused(bare("vit"), folder, "format version 4.*Upgrade")


def test_weights_that_are_not_finite_are_refused(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "gates.safetensors").items()}
    tensors["gates.3.bias"][0] = torch.nan
    save_file(tensors, folder / "gates.safetensors")
    assert_refused(bare("vit"), folder, "not finite")


# A module without weights says nothing about the width that is claimed for it.
WIDE_BLOCK = (["blocks"], [{"path": "pos_drop", "index": None, "width": 10**13}])


@pytest.mark.parametrize(
    "changes",
    [
        [(["gates", 0, "options", "dim"], 10**6)],
        [(["gates", 0, "options", "dim"], 10**13)],
        [(["gates", 0, "options", "dim"], 10**6), (["gates", 0, "stored"], False)],
        [(["gates", 0, "options", "rank"], 10**13)],
        [(["blocks", 0, "width"], 10**13)],
        [(["format_version"], 1), WIDE_BLOCK],
        [(["format_version"], 1), WIDE_BLOCK, (["options", "rank"], "8")],
        [(["format_version"], 1), (["domains"], [str(number) for number in range(100_000)])],
    ],
)
def test_a_configuration_cannot_ask_for_more_than_its_weights_hold(folder, changes, monkeypatch):
    monkeypatch.setattr(Controller, "add_gate", lambda *_: pytest.fail("a gate was allocated"))
    edit(folder, *changes)
    assert_refused(bare("vit"), folder, r"gates\.json|another backbone|must be")


def places_in(node, path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node[:2]) if isinstance(node, list) else ()
    return [place for key, child in children for place in [(*path, key), *places_in(child, (*path, key))]]


@pytest.mark.filterwarnings("ignore:.*another task head")
def test_any_wrong_value_loads_or_is_refused_with_the_model_untouched(folder):
    model, text = bare("vit"), (folder / "gates.json").read_text()
    before = attributes_of(model)
    for place in places_in(json.loads(text)):
        for value in (None, "x", -1, 0.5, 10**400, [], {"x": 1}):
            (folder / "gates.json").write_text(text)
            edit(folder, (place, value))
            with suppress(InputError):
                assert run(load_gates(model, folder), "vit").isfinite().all()
                unwrap(model)
            assert attributes_of(model) == before, (place, value)


def test_a_hub_id_fetches_only_the_gates_at_the_revision(folder, monkeypatch):
    asked = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: asked.append((a, k)) or str(folder))
    assert load_gates(bare("vit"), "someone/gates", revision="v2").get_omega()["device"] == 0.6
    files = ["gates.json", "gates.safetensors", "statistics.safetensors", "split.csv"]
    assert asked == [(("someone/gates",), {"revision": "v2", "allow_patterns": files})]


def test_a_failed_download_and_a_missing_folder_are_explained(tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no connection")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    assert_refused(bare("vit"), "someone/gates", "no local folder.*no connection")
    assert_refused(bare("vit"), tmp_path / "absent", "does not exist")


def test_saving_onto_a_file_is_refused(folder):
    with pytest.raises(InputError, match="is a file"):
        gated("vit").save_gates(folder / "gates.json")
