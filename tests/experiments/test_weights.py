"""The published PANNs files are imitated here from their documented keys and shapes."""

import argparse
import functools
import http.server
import pickle
import threading
import zipfile
from pathlib import Path

import numpy as np
import own_models
import pytest
import timm
import torch
from safetensors.torch import save_file

import kitlib
from kitlib import KitError
from kitlib.experiments.weights import load_weights
from kitlib.files.checkpoints import read_tensors
from kitlib.files.storage import file_digest, write_document
from kitlib.models import panns


def filled(*shape):
    """A tensor whose values vary along the last axis only, which keeps the file small."""
    return torch.rand(shape[-1]).expand(shape)


def norm(prefix, width):
    tensors = {f"{prefix}.{name}": filled(width) for name in ("weight", "bias", "running_mean", "running_var")}
    return tensors | {f"{prefix}.num_batches_tracked": torch.tensor(9)}


def block(prefix, inputs, width):
    convolutions = {
        f"{prefix}.conv1.weight": filled(width, inputs, 3, 3),
        f"{prefix}.conv2.weight": filled(width, width, 3, 3),
    }
    return convolutions | norm(f"{prefix}.bn1", width) | norm(f"{prefix}.bn2", width)


def imitation(name, bins):
    state = {
        f"spectrogram_extractor.stft.conv_{part}.weight": filled(bins, 1, 2 * bins - 2) for part in ("real", "imag")
    }
    state |= {"logmel_extractor.melW": filled(bins, 64)} | norm("bn0", 64) | block("conv_block1", 1, 64)
    if name == "cnn14":
        for number in range(2, 7):
            state |= block(f"conv_block{number}", 16 << number, 32 << number)
    else:
        for layer, units in enumerate([3, 4, 6, 3], 1):
            width = 32 << layer
            for unit in range(units):
                widens = layer > 1 and unit == 0
                state |= block(f"resnet.layer{layer}.{unit}", width >> widens, width)
                if widens:
                    state[f"resnet.layer{layer}.0.downsample.1.weight"] = filled(width, width // 2, 1, 1)
                    state |= norm(f"resnet.layer{layer}.0.downsample.2", width)
        state |= block("conv_block_after1", 512, 2048)
    for layer, width in [("fc1", 2048), ("fc_audioset", 527)]:
        state |= {f"{layer}.weight": filled(width, 2048), f"{layer}.bias": filled(width)}
    return state


def save(state, path):
    """With a sampler's arrays, pickled as NumPy 1 did."""
    new = path.with_suffix(".new")
    torch.save({"iteration": 1, "model": state, "sampler": {"indexes": np.arange(5)}}, new)
    with zipfile.ZipFile(new) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"numpy._core", b"numpy.core"))
    return path


@pytest.mark.parametrize(("name", "bins", "keys"), [("cnn14", 257, 84), ("resnet38", 513, 246)])
def test_published_checkpoints_load_whole_or_not_at_all(name, bins, keys, tmp_path):
    state, model, path = imitation(name, bins), kitlib.build_model(name, 3, pretrained=False), tmp_path / "w.pth"
    assert len(state) == keys
    load_weights(model, save(state, path))
    assert torch.equal(model.predictor.body.conv_block1.conv2.weight, state["conv_block1.conv2.weight"].transpose(2, 3))
    assert torch.equal(model.frontend.band_norm.running_var, state["bn0.running_var"])
    for wrong, message in [
        (
            {key: value for key, value in state.items() if key != "conv_block1.bn2.bias"},
            "Missing key.*conv_block1.bn2.bias",
        ),
        (state | {"extra.weight": filled(1)}, "Unexpected key.*extra.weight"),
        (imitation("cnn14", 513), "is not the checkpoint for cnn14" if name == "cnn14" else "Missing key"),
    ]:
        with pytest.raises(KitError, match=message):
            load_weights(model, save(wrong, path))


def test_a_download_is_checked_against_its_digest(tmp_path, monkeypatch):
    served = save(imitation("cnn14", 257), tmp_path / panns.PUBLISHED["cnn14"].file)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(panns, "SOURCE", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(KitError, match="cannot be had.*invalid hash"):
            kitlib.build_model("cnn14", 3)
        monkeypatch.setitem(panns.PUBLISHED, "cnn14", panns.PUBLISHED["cnn14"]._replace(sha256=file_digest(served)))
        assert kitlib.build_model("cnn14", 3).frontend.band_norm.num_batches_tracked == 9
        server.shutdown()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


class Opens(Touches):
    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_code_is_not_run(tmp_path):
    torch.save({"model": Touches(tmp_path / "ran")}, tmp_path / "w.pth")
    (tmp_path / "plain.pth").write_bytes(pickle.dumps(Touches(tmp_path / "ran"), 2))
    for name in ("w.pth", "plain.pth"):
        with pytest.raises(KitError, match="never run"):
            read_tensors(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_an_outside_backbone_with_other_classes_and_three_channels(tmp_path):
    theirs = timm.create_model("resnet10t", num_classes=999).state_dict()
    torch.save({"state_dict": {f"module.encoder.{key}": value for key, value in theirs.items()}}, tmp_path / "w.ckpt")
    model = kitlib.build_model(kitlib.get_recipe("b0", predictor="resnet10t"), 3, pretrained=False)
    load_weights(model, tmp_path / "w.ckpt")
    ours = model.predictor.body.network.state_dict()
    assert torch.equal(ours["layer4.0.conv2.weight"], theirs["layer4.0.conv2.weight"])
    torch.testing.assert_close(ours["conv1.0.weight"], theirs["conv1.0.weight"].sum(1, keepdim=True))
    with pytest.raises(KitError, match="does not fit"):
        load_weights(kitlib.build_model("demo", 3), tmp_path / "w.ckpt")


@pytest.mark.parametrize("key", ["model", "net"])
def test_what_a_checkpoint_holds_beside_its_tensors_is_ignored(key, tmp_path):
    scores = {"best": np.float64(0.9), "epoch": np.int32(3), "per_class": np.ones(3, "f4"), "done": np.bool_(True)}
    others = {"args": argparse.Namespace(out=tmp_path), "trap": argparse.Namespace(of=Opens(tmp_path / "ran"))}
    torch.save({key: {"weight": torch.ones(2)}} | scores | others, tmp_path / "w.pth")
    assert {name: tensor.tolist() for name, tensor in read_tensors(tmp_path / "w.pth").items()} == {"weight": [1, 1]}
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_in_the_old_format_may_hold_numpy_values(tmp_path):
    content = {"model": {"weight": torch.ones(2)}, "best": np.float64(0.9), "indexes": np.arange(5)}
    torch.save(content, tmp_path / "new.pth", _use_new_zipfile_serialization=False)
    (tmp_path / "old.pth").write_bytes((tmp_path / "new.pth").read_bytes().replace(b"numpy._core", b"numpy.core"))
    assert list(read_tensors(tmp_path / "old.pth")) == list(read_tensors(tmp_path / "new.pth")) == ["weight"]


def as_run(model, classes, folder):
    save_file({key: value.contiguous() for key, value in model.state_dict().items()}, folder / "model.safetensors")
    write_document(folder / "run.json", {"network": {"classes": classes}})
    return folder


@pytest.mark.parametrize(
    "pooling", [{"pooling": "attention"}, {"learn_sharpness": "learned"}, {"learn_sharpness": "per_species"}]
)
def test_a_warm_start_predicts_what_its_run_did_for_the_shared_classes(pooling, tmp_path):
    torch.manual_seed(0)
    earlier, later = (kitlib.build_model("demo", classes, **pooling).eval() for classes in (3, 4))
    earlier.predictor.classifier.weight.data *= 200
    earlier.pooling.log_sharpness.data.normal_()
    load_weights(later, as_run(earlier, ["a", "b", "c"], tmp_path), ["new", "c", "other", "a"])
    waves = torch.randn(2, 32_000) * torch.linspace(0, 1, 32_000) ** 4
    torch.testing.assert_close(later(waves)[:, [3, 1]], earlier(waves)[:, [0, 2]])


def own(make, n_classes):
    """With other values in every tensor that is learnt."""
    model = kitlib.build_model("demo", n_classes, model=make, excerpt_s=1).eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def same(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


@pytest.mark.parametrize("make", [own_models.Sed, own_models.Lstm])
@pytest.mark.parametrize("n_classes", [3, 24])  # as many as Lstm's hidden layers have channels
def test_an_own_model_keeps_the_rows_of_the_shared_classes(make, n_classes, tmp_path):
    earlier, later = own(make, 24), own(make, n_classes)
    names = [f"class{number}" for number in range(24)]
    load_weights(later, as_run(earlier, names, tmp_path), ["new", *names[:0:-1]][:n_classes])
    waves = torch.randn(2, 32_000)
    torch.testing.assert_close(later(waves)[:, 1:], earlier(waves).flip(1)[:, : n_classes - 1])
    with pytest.raises(KitError, match="does not fit"):
        load_weights(own(own_models.Transformer, 24), tmp_path, names)


@pytest.mark.parametrize("prefix", ["", "module.", "model._orig_mod.net."])
def test_an_own_models_checkpoint_fills_it_under_any_prefix(prefix, tmp_path, capsys):
    theirs, ours, fewer = (own(own_models.Sed, n_classes) for n_classes in (7, 7, 3))
    torch.save({prefix + key: value for key, value in theirs.network.state_dict().items()}, tmp_path / "w.pt")
    load_weights(ours, tmp_path / "w.pt")
    assert same(ours, theirs) and not capsys.readouterr().err
    load_weights(fewer, tmp_path / "w.pt")
    assert same(fewer.network.encoder, theirs.network.encoder) and same(fewer.network.norm, theirs.network.norm)
    assert "does not fill: network.logits.weight, network.logits.bias, network.attention" in capsys.readouterr().err
    with pytest.raises(KitError, match="w.pt does not fit your model"):
        load_weights(own(own_models.Lstm, 7), tmp_path / "w.pt")


def test_named_and_numbered_layers_fill_each_other(tmp_path):
    numbered = own(own_models.Sed, 3)
    save_file(numbered.network.state_dict(), tmp_path / "numbered.safetensors")  # which sorts the names
    named = kitlib.build_model(kitlib.get_recipe("b0", predictor="test_efficientnet"), 3, pretrained=False)
    load_weights(named, tmp_path / "numbered.safetensors")
    assert same(named.predictor.body, numbered.network.encoder)

    backbone = timm.create_model("test_efficientnet", in_chans=1)
    backbone.bn1.weight.data.normal_()
    save_file(backbone.state_dict(), tmp_path / "named.safetensors")
    load_weights(numbered, tmp_path / "named.safetensors")
    assert same(numbered.network.encoder, backbone)


def test_an_own_models_body_is_all_but_its_layers_per_class():
    model = own(own_models.Sed, 32)
    body = set(model.body_parameters())
    head = {name.split(".")[1] for name, parameter in model.named_parameters() if parameter not in body}
    assert head == {"logits", "attention"}
