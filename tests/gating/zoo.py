"""Tiny models of every supported architecture, their inputs, and the gate's formula written out on its own."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import transformers
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from congater_audio import gate_parameters, wrap_transformer

DOMAINS = ["device", "place"]
BATCH, WIDTH, CLASSES = 3, 16, 5

_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
_CONVOLUTIONS = {
    "conv_dim": (8, 8),
    "conv_kernel": (10, 8),
    "conv_stride": (5, 8),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
_SPEECH = _SIZES | {"classifier_proj_size": 8, "layerdrop": 0.0, "apply_spec_augment": False}
_WHISPER = {"d_model": WIDTH, "max_source_positions": 10, "num_mel_bins": 8, "classifier_proj_size": 8}
_WHISPER |= {"vocab_size": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 1}
for _side in ("encoder", "decoder"):
    _WHISPER |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 32}
_CLAP = {"spec_size": 32, "num_mel_bins": 8, "window_size": 4, "patch_embeds_hidden_size": 8, "depths": [1, 1]}
_CLAP |= {"num_attention_heads": [2, 2], "hidden_size": WIDTH, "projection_dim": 8}
SETTINGS = {
    "audio-spectrogram-transformer": _SIZES | {"max_length": 36, "num_mel_bins": 26},
    "wav2vec2": _SPEECH | _CONVOLUTIONS,
    "hubert": _SPEECH | _CONVOLUTIONS,
    "wavlm": _SPEECH | _CONVOLUTIONS,
    "data2vec-audio": _SPEECH | _CONVOLUTIONS,
    "wav2vec2-bert": _SPEECH | {"feature_projection_input_dim": 8, "conv_depthwise_kernel_size": 3},
    "wav2vec2-conformer": _SPEECH | _CONVOLUTIONS | {"conv_depthwise_kernel_size": 3},
    "whisper": _WHISPER,
    "clap_audio_model": _CLAP,
}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def real_frames(length):
    return torch.arange(length) < torch.tensor([length, length * 3 // 4, length // 2])[:, None]


def config_of(model_type, **changes):
    settings = SETTINGS[model_type] | {"num_labels": CLASSES, "initializer_range": 0.2, "init_std": 0.2}
    return transformers.AutoConfig.for_model(model_type, **settings | changes)


@dataclass(frozen=True)
class Architecture:
    """`blocks` and `head` are the right answers for discovery."""

    build: Callable[..., nn.Module]
    inputs: dict[str, torch.Tensor]
    blocks: list[str]
    head: str | None = None
    batch_axis: int = 0


def _from_transformers(model_type, model_class, inputs, blocks, head=None):
    return Architecture(lambda **changes: model_class(config_of(model_type, **changes)), inputs, blocks, head)


def _two(path):
    return [f"{path}.0", f"{path}.1"]


def _hear21passt():
    from hear21passt.models import passt

    passt.first_RUN = False  # or it prints its shapes
    sizes = {"embed_dim": WIDTH, "depth": 2, "num_heads": 2, "num_classes": CLASSES}
    return passt.PaSST(img_size=(32, 48), stride=16, distilled=True, **sizes)


def _vit(num_classes=CLASSES):
    return VisionTransformer(16, 8, in_chans=1, num_classes=num_classes, embed_dim=WIDTH, depth=2, num_heads=2)


def _encoder(batch_first):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0.0, batch_first=batch_first)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)


def _architectures():
    t = transformers
    waves = {"input_values": noise(BATCH, 400), "attention_mask": real_frames(400).long()}
    frames = {"input_features": noise(BATCH, 8, 8), "attention_mask": real_frames(8).long()}
    for name, model_type, prefix, base, inputs in [
        ("wav2vec2", "wav2vec2", "Wav2Vec2", "wav2vec2", waves),
        ("hubert", "hubert", "Hubert", "hubert", waves),
        ("wavlm", "wavlm", "WavLM", "wavlm", waves),
        ("data2vec", "data2vec-audio", "Data2VecAudio", "data2vec_audio", waves),
        ("w2v-bert", "wav2vec2-bert", "Wav2Vec2Bert", "wav2vec2_bert", frames),
        ("conformer", "wav2vec2-conformer", "Wav2Vec2Conformer", "wav2vec2_conformer", waves),
    ]:
        bare, classifier = getattr(t, f"{prefix}Model"), getattr(t, f"{prefix}ForSequenceClassification")
        yield f"{name}-encoder", _from_transformers(model_type, bare, inputs, _two("encoder.layers"))
        yield name, _from_transformers(model_type, classifier, inputs, _two(f"{base}.encoder.layers"), "classifier")

    ast, inputs = "audio-spectrogram-transformer", {"input_values": noise(BATCH, 36, 26)}
    # transformers has moved AST's blocks between versions.
    modules = t.ASTModel(config_of(ast)).named_modules()
    blocks = [path for path, module in modules if type(module).__name__ == "ASTLayer"]
    yield "ast-encoder", _from_transformers(ast, t.ASTModel, inputs, blocks)
    blocks = [f"audio_spectrogram_transformer.{path}" for path in blocks]
    yield "ast", _from_transformers(ast, t.ASTForAudioClassification, inputs, blocks, "classifier")

    inputs, encoder = {"input_features": noise(BATCH, 8, 20)}, t.models.whisper.modeling_whisper.WhisperEncoder
    yield "whisper-encoder", _from_transformers("whisper", encoder, inputs, _two("layers"))
    classifier = t.WhisperForAudioClassification
    yield "whisper", _from_transformers("whisper", classifier, inputs, _two("encoder.layers"), "classifier")

    clap, inputs = "clap_audio_model", {"input_features": noise(BATCH, 1, 128, 8)}
    blocks = [f"audio_encoder.layers.{stage}.blocks.0" for stage in (0, 1)]
    yield "clap-encoder", _from_transformers(clap, t.ClapAudioModel, inputs, blocks)
    blocks = [f"audio_model.{path}" for path in blocks]
    yield "clap", _from_transformers(clap, t.ClapAudioModelWithProjection, inputs, blocks, "audio_projection")

    yield "passt", Architecture(_hear21passt, {"x": noise(BATCH, 1, 32, 48)}, _two("blocks"), "head")
    yield "vit", Architecture(_vit, {"x": noise(BATCH, 1, 16, 16)}, _two("blocks"), "head")

    tokens, padding = noise(BATCH, 8, WIDTH), {"src_key_padding_mask": ~real_frames(8)}
    yield "torch", Architecture(lambda: _encoder(True), {"src": tokens} | padding, _two("layers"))
    inputs = {"src": tokens.transpose(0, 1)} | padding
    yield "torch-sequence-first", Architecture(lambda: _encoder(False), inputs, _two("layers"), batch_axis=1)


ZOO = dict(_architectures())
FAMILIES = [name for name in ZOO if not name.endswith("-encoder")]
FROM_TRANSFORMERS = [name for name in ZOO if not name.startswith(("passt", "vit", "torch"))]


def build(name, seed=0, **changes):
    """A bare model in eval mode. Every weight is moved, since some start at zero and would hide the blocks."""
    torch.manual_seed(seed)
    model = ZOO[name].build(**changes).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


@cache
def _built(name):
    return build(name)


def bare(name):
    return copy.deepcopy(_built(name))


def randomise(parameters, seed=1):
    """Give gates weights that change the output visibly."""
    with torch.no_grad():
        for index, parameter in enumerate(parameters):
            parameter.copy_(0.3 * noise(*parameter.shape, seed=seed + index) + (parameter.ndim == 1))


def with_gates(model, **options):
    randomise(gate_parameters(wrap_transformer(model, DOMAINS, **options)))
    return model


def gated(name, **options):
    return with_gates(bare(name), **options)


def one_block(name):
    """Gated, and cut short for the compiler, whose time grows with every operation."""
    model = bare(name)
    if not name.startswith("clap"):  # whose blocks differ in width
        del model.get_submodule(ZOO[name].blocks[0].rpartition(".")[0])[1]
    return with_gates(model)


def inputs_of(name, dtype=torch.float32):
    return {key: x.to(dtype, copy=True) if x.is_floating_point() else x for key, x in ZOO[name].inputs.items()}


def main_tensor(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def run(model, name, dtype=torch.float32):
    return main_tensor(model(**inputs_of(name, dtype)))


def loss_of(output):
    return (output.float() * noise(*output.shape, seed=7)).sum()


def gate_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [parameter.grad.clone() for parameter in gate_parameters(model)]


def literal_gate(x, weight, bias, omega):
    return 1 - math.log2(1 + omega) / (1 + torch.exp(x @ weight.T + bias))


def reference(name, model, omega):
    """A bare model that applies the published formula, with the gate weights of `model`, through hooks."""
    twin = bare(name)
    if isinstance(twin, nn.TransformerEncoder):
        twin.use_nested_tensor = False
    for index, path in enumerate(ZOO[name].blocks):
        weights = {domain: gate_parameters(model, domain)[2 * index : 2 * index + 2] for domain in omega}

        def hook(module, args, output, weights=weights):
            x = output if isinstance(output, torch.Tensor) else output[0]
            y = x * math.prod(literal_gate(x, *weights[domain], omega[domain]) for domain in omega)
            return y if isinstance(output, torch.Tensor) else (y, *output[1:])

        twin.get_submodule(path).register_forward_hook(hook)
    return twin


class Operations(TorchDispatchMode):
    """Lists the tensor operations that run inside the block."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func))
        return func(*args, **(kwargs or {}))


def attributes_of(model):
    return {
        path: (sorted(vars(module)), len(module._forward_pre_hooks), len(module._forward_hooks))
        for path, module in model.named_modules()
    }


def snapshot(model):
    """Everything that wrapping could leave behind, in a form that compares with ==."""
    return attributes_of(model), {key: value.tolist() for key, value in model.state_dict().items()}
