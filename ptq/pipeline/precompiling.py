"""Compile the solver's slowest kernels in the background, while the model is read and its text is sampled."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from ptq.kernels.compiler import cached_kernel
from ptq.kernels.gpu import architecture, has_kernels
from ptq.kernels.solver import sweep_constants
from ptq.methods.gptq import can_search_while_sweeping
from ptq.methods.ranges import CANDIDATES, candidate_ratios
from ptq.pipeline.job import solver_config
from ptq.planning.plan import Plan
from ptq.planning.sizes import Target
from ptq.util.devices import CPU

THREADS = 4


def sweep_variants(plan: Plan) -> list[dict[str, int]]:
    """The constants of each sweep that the run may launch. One takes seconds to compile."""
    schemes = list(plan.layers.schemes.values())
    if plan.method.chooses_schemes:
        target = Target(plan.recipe, plan.exporter, plan.layers)
        by_shape = {plan.layers.shapes[name]: name for name in plan.layers.unclaimed}
        schemes += [option for name in by_shape.values() for option in target.options(name)]
    variants = []
    for spec in map(solver_config(plan).spec_for, dict.fromkeys(schemes)):
        element = spec.grid.element
        if element.is_half or element.has_codebook or element.is_trellis:
            continue
        if can_search_while_sweeping(spec):
            ratios, _ = candidate_ratios(spec, CANDIDATES, CPU)
            variants.append(sweep_constants(spec, len(ratios)))
        if plan.method.rounding.refine or not can_search_while_sweeping(spec):
            variants.append(sweep_constants(spec, 0))
    return [variant for index, variant in enumerate(variants) if variant not in variants[:index]]


@contextmanager
def precompiling(plan: Plan) -> Iterator[None]:
    """It only fills the cache. Any error comes again when the kernel is launched."""
    pool = ThreadPoolExecutor(THREADS)
    if plan.method.gptq and has_kernels(plan.device):
        for constants in sweep_variants(plan):
            pool.submit(cached_kernel, "sweep", constants, architecture(plan.device))
    try:
        yield
    finally:
        pool.shutdown(cancel_futures=True)
