"""What would stop stock transformers from running a compressed-tensors checkpoint. Each rule is tested against it."""

from ptq.export.exporter import Runtime
from ptq.formats.compressed_config import REFUSAL, format_name, is_packed
from ptq.formats.scheme import NVFP4, Schemes
from ptq.formats.w4a8 import rounds_products
from ptq.layers.layer_plan import LayerPlan
from ptq.model.architecture import lists_of_blocks, owner_of
from ptq.model.attention import has_latent
from ptq.model.block_copies import clone_block
from ptq.model.experts import Experts
from ptq.model.keys import conversion_patterns, split_patterns
from ptq.model.linears import expert_owners, names_under
from ptq.model.skeleton import Skeleton


def _initializer_needs_weights(skeleton: Skeleton, schemes: Schemes) -> bool:
    """transformers runs a model's initializer as it loads, and some reach for a weight that packed layers lack."""
    model = skeleton.model
    packed_layers = [name for name, scheme in schemes.items() if is_packed(scheme)]
    stacks = {*skeleton.stacks, *lists_of_blocks(model)}
    for path in {f"{stack}.{index}" for stack in stacks for index in (0, len(model.get_submodule(stack)) - 1)}:
        owner = owner_of(model, path)
        block = clone_block(model.get_submodule(path))
        for name in names_under(f"{path}.", packed_layers):
            del block.get_submodule(name).weight
        for module in block.modules():
            if any(isinstance(part, Experts) for part in module.modules()):
                continue  # it has other code there than ptq's stand-ins for fused experts
            try:
                owner._init_weights(module)
            except AttributeError as error:
                if "'weight'" not in str(error):
                    raise
                return True
    return False


def dequantizes_on_loading(skeleton: Skeleton, schemes: Schemes) -> bool:
    """Whether the config asks for that. Otherwise a hook does it when the model is first called.

    sentence-transformers and an encoder-decoder's `generate` go past that hook. But on loading, transformers takes the
    first scheme for every layer's, and drops the rounding of activations.
    """
    scheme, *others = set(schemes.values())
    return not (skeleton.is_language_model or others or scheme.activations or expert_owners(skeleton))


def _experts_obstacle(skeleton: Skeleton, schemes: Schemes) -> str | None:
    """Stock transformers has a loader of its own for experts, which knows fewer schemes."""
    experts = expert_owners(skeleton)
    if not experts:
        return None
    if skeleton.text_config.model_type == "llama4_text":  # whose experts it loads as ordinary Linears
        return None
    if skeleton.foreign_experts:
        return "it takes this architecture's experts only stacked and unquantized"
    if any(name not in schemes for name in experts):
        return "it cannot load experts that are left unquantized beside quantized layers"
    scheme, *others = {schemes[name] for name in experts}
    if others:
        return "it would apply one scheme to the experts of all blocks"
    grid = scheme.weights
    if not grid.symmetric or grid.granularity == "block" or format_name(scheme) == "int-quantized":
        return "it fails on experts with zero points, block scales or INT8 activations"
    if grid.element == NVFP4:
        return "it would drop the global scale of NVFP4 experts"
    if scheme.activations:
        return "it would not round the activations of experts"
    return None


def transformers_obstacle(skeleton: Skeleton, schemes: Schemes, has_kv_scales: bool) -> str | None:
    if skeleton.embedding_matrix in schemes:
        return "its initializer fails on quantized embeddings"
    patterns = conversion_patterns(skeleton.model, skeleton.converted)
    if key := next((key for key, pattern in patterns.items() if pattern.endswith(".weight")), None):
        return f"its newer releases fail on unquantized weights that they convert as they load, such as {key}"
    if any(pattern.endswith(".weight") for pattern in split_patterns(skeleton.model)):
        return "its newer releases fail on any quantized model of this architecture, as they prepare to split a weight"
    if has_kv_scales and any(has_latent(module) for _, module in skeleton.block_modules()):
        return "it would round each head's keys and values, where these scales are for the latent"
    if any(f"{name}.weight" in skeleton.transposed for name in schemes):
        return "it cannot load quantized Conv1D layers"
    if not dequantizes_on_loading(skeleton, schemes) and _initializer_needs_weights(skeleton, schemes):
        return "this architecture's initializer fails on packed layers"
    return _experts_obstacle(skeleton, schemes)


def transformers_runtime(skeleton: Skeleton, layers: LayerPlan, obstacle: str | None) -> Runtime:
    """`obstacle` is one that the format knows of."""
    conditions = []
    if any(rounds_products(scheme, skeleton.stored_dtype) for scheme in set(layers.schemes.values())):
        conditions = ["Stock transformers leaves out one rounding that vLLM and ptq make: of each W4A8 weight to FP8."]
    if dequantizes_on_loading(skeleton, layers.schemes):
        if _initializer_needs_weights(skeleton, layers.schemes):
            conditions.append("It needs a recent transformers: 5.27 loads it, and 5.17 stops with an AttributeError.")
    elif not skeleton.is_language_model:
        conditions.append("sentence-transformers and `generate` fail on it until the model has been called directly.")
    support = "loads it with compressed-tensors installed, but dequantizes it"
    obstacle = obstacle or transformers_obstacle(skeleton, layers.schemes, layers.has_kv_scales)
    return Runtime("transformers", "Stock transformers", support, obstacle, conditions)


def transformers_refusal(reason: str | None) -> dict[str, str]:
    """An entry of config.json that makes it refuse the checkpoint: it takes the sentence for a weight file's name."""
    return {"transformers_weights": f"{REFUSAL} stock transformers: {reason}. Use ptq.load."} if reason else {}
