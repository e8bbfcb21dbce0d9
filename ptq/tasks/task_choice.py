"""Which task a model is for, by its head."""

from collections.abc import Mapping
from typing import Any

from ptq.model.skeleton import Skeleton
from ptq.tasks.embedding import Embedding
from ptq.tasks.labels import Labels, MaskedTokens
from ptq.tasks.next_token import NextToken
from ptq.tasks.ordering import Ordering
from ptq.tasks.sequence_to_sequence import SequenceToSequence
from ptq.tasks.task import Task

WITHOUT_HEAD = ("AutoModel", "AutoModelForTextEncoding")
OF_A_WHOLE_INPUT = tuple(f"AutoModelFor{kind}Classification" for kind in ("Sequence", "Image", "Audio"))


def _task_class(skeleton: Skeleton) -> type[Task]:
    if skeleton.is_language_model:
        return NextToken
    if skeleton.is_sequence_to_sequence:
        return SequenceToSequence
    if skeleton.auto_class in WITHOUT_HEAD:
        return Embedding
    if skeleton.auto_class == "AutoModelForMaskedLM":
        return MaskedTokens
    config = skeleton.model.config
    gives_numbers = config.num_labels == 1 or config.problem_type == "regression"
    return Ordering if gives_numbers and skeleton.auto_class in OF_A_WHOLE_INPUT else Labels


def choose_task(skeleton: Skeleton, chat_options: Mapping[str, Any], example_tokens: int = 0) -> Task:
    return _task_class(skeleton)(skeleton, chat_options, example_tokens)
