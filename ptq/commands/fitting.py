"""--fit: the weights get what the KV cache and the runtime leave."""

from bisect import bisect_right
from dataclasses import replace

from ptq.commands.run import Request
from ptq.planning.sizes import Target
from ptq.recipe import Recipe, with_goal_met_by
from ptq.util.messages import PtqError
from ptq.util.numbers import format_memory, parse_size

ANY_SIZE = 2**62


def with_fitting_size(request: Request, recipe: Recipe) -> Recipe:
    memory = parse_size("fit", recipe.fit or 0)
    plan = request.plan(with_goal_met_by(recipe, ANY_SIZE))
    exporter = plan.exporter
    smallest, largest = Target(plan.recipe, exporter, plan.layers).size_range()

    def least_memory(context: int) -> int:
        return smallest + sum(exporter.serving_overhead(context))

    if least_memory(exporter.context) > memory:
        need = f"{exporter.context:,} tokens need {format_memory(least_memory(exporter.context))} at the fewest bits"
        longest = bisect_right(range(1, exporter.context), memory, key=least_memory)
        if not longest:
            raise PtqError(f"{need}. No context fits {recipe.fit}: one token needs {format_memory(least_memory(1))}.")
        raise PtqError(f"{need}. --context {longest} would just fit {recipe.fit}, and less would leave more bits.")
    size = min(largest, memory - sum(exporter.serving_overhead(exporter.context)))
    return with_goal_met_by(replace(recipe, context=exporter.context), size)
