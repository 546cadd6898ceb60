"""Resolution of the `model` section of a space to an object that builds the model in any process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from torch import nn
from torch.nn.parameter import is_lazy

from tune_harness.cache import Cache
from tune_harness.errors import HarnessError, InputError, format_suggestion
from tune_harness.formats import FORMAT_VERSION
from tune_harness.models.builtin import BUILT_IN
from tune_harness.models.factory import (
    Arguments,
    BuiltInFactory,
    CallableFactory,
    Factory,
    ModelInputSpec,
    UserFactory,
    get_image_size,
)
from tune_harness.models.initial_weights import InitialWeights, LoadReport
from tune_harness.models.probing import run_blank_image
from tune_harness.models.sharing import SharingGuard
from tune_harness.models.zoo import TIMM_NAME, TimmFactory, TorchvisionFactory, list_torchvision_names
from tune_harness.space.model import ModelSpec
from tune_harness.usercode import Code, ProcessLocal, compute_fingerprint, describe_failure, is_code_reference


@dataclass(frozen=True)
class ModelSource:
    """Builds the model. It pickles, and works on any node whose cache has its `entries`."""

    label: str
    code_fingerprint: str
    """Depends on the code and its import statements, but not on `weights` or `dependency_fingerprint`."""
    factory: Factory
    needs: ModelInputSpec = field(default_factory=ModelInputSpec)
    weights: InitialWeights | None = None
    dependency_fingerprint: str | None = None
    """Of the further modules and files that the model and the task were seen to use."""
    _local: ProcessLocal = field(default_factory=ProcessLocal, repr=False, compare=False)

    @property
    def fingerprint(self) -> str:
        """Depends on the code, on the files that it uses, and on the content of the initial weights."""
        parts = [self.code_fingerprint, self.weights and self.weights.digest]
        if self.dependency_fingerprint:
            parts.append(self.dependency_fingerprint)
        return compute_fingerprint(*parts)

    @property
    def code(self) -> Code | None:
        return self.factory.code if isinstance(self.factory, UserFactory) else None

    @property
    def entries(self) -> tuple[str, ...]:
        entries = self.code.entries if self.code else ()
        return (*entries, self.weights.entry) if self.weights else entries

    @property
    def needs_reference(self) -> bool:
        """Whether the next `build` first calls `build_reference`."""
        return self._is_user_defined and not self._guard.has_reference

    def build(self, cache: Cache, args: Arguments, hints: Arguments) -> nn.Module:
        """Build a model that shares no tensor with any other, without the initial weights.

        Args:
            cache: The cache that has `entries`.
            args: The values of `model.args`.
            hints: The task's values, which the factory gets if its signature names them.

        Raises:
            InputError: The factory failed, called `sys.exit`, or returned no `torch.nn.Module`.
        """
        create_model = partial(self._create_model, cache, args, hints)
        with self._convert_errors(args):
            model = self._guard.build_model(create_model) if self._is_user_defined else create_model()
            # Lazy layers have no shapes until they have seen an input.
            if any(map(is_lazy, model.parameters())) and (size := get_image_size(hints)) and "in_channels" in hints:
                run_blank_image(model, hints["in_channels"], size)
        # A built-in model may be on the meta device, where it is built only to check its arguments.
        return model if isinstance(self.factory, BuiltInFactory) else model.cpu()

    def build_reference(self, cache: Cache, args: Arguments, hints: Arguments) -> None:
        """Build the model with which `build` compares its results to detect shared tensors."""
        with self._convert_errors(args):
            self._guard.build_reference(partial(self._create_model, cache, args, hints))

    def load_weights(self, model: nn.Module, cache: Cache) -> LoadReport:
        """Load the initial weights into `model`, if there are any."""
        return self.weights.load_into(model, cache) if self.weights else LoadReport()

    @property
    def _is_user_defined(self) -> bool:
        return isinstance(self.factory, UserFactory | CallableFactory)

    @property
    def _guard(self) -> SharingGuard:
        if not hasattr(self._local, "guard"):
            self._local.guard = SharingGuard(self.label)
        return self._local.guard

    def _create_model(self, cache: Cache, args: Arguments, hints: Arguments) -> nn.Module:
        model = self.factory.create(cache, args, hints)
        if not isinstance(model, nn.Module):
            raise InputError(f"model.name: '{self.label}' must return a torch.nn.Module, not {type(model).__name__}.")
        return model

    @contextmanager
    def _convert_errors(self, args: Arguments) -> Iterator[None]:
        try:
            yield
        except HarnessError, MemoryError:
            raise
        except (Exception, SystemExit) as error:
            given = f" with {dict(args)}" if args else ""
            raise InputError(f"model: building '{self.label}'{given} failed: {describe_failure(error)}") from error


def resolve_model(spec: ModelSpec, cache: Cache, format_version: int = FORMAT_VERSION) -> ModelSource:
    """Find the model of `spec`, and put all that workers need into `cache`.

    Raises:
        InputError: The name is unknown, the user's code fails to import, or the weights do not apply.
    """
    source = _resolve_name(spec.name, cache, format_version)
    if spec.rename and spec.weights in (None, "pretrained"):
        raise InputError("model.rename has no effect unless model.weights is a file.")
    if spec.weights_key and spec.weights in (None, "pretrained"):
        raise InputError("model.weights_key has no effect unless model.weights is a file.")
    if spec.weights is None:
        return source
    if spec.weights != "pretrained":
        weights = InitialWeights.from_file(spec.weights, spec.rename, cache, spec.weights_key, format_version)
        return replace(source, weights=weights)
    if not isinstance(source.factory, TorchvisionFactory | TimmFactory):
        raise InputError(
            f"model.weights: 'pretrained' is for models of torchvision and timm. Give '{source.label}' a file."
        )
    pretrained = source.factory.get_pretrained()
    weights = InitialWeights.from_library(pretrained, cache, format_version)
    return replace(source, weights=weights, needs=pretrained.needs)


def is_library_model(name: str) -> bool:
    """Return whether building `name` runs none of the user's code and downloads nothing."""
    return (
        name in BUILT_IN
        or bool(TIMM_NAME.fullmatch(name))
        or (name.isidentifier() and name in list_torchvision_names())
    )


def _resolve_name(name: object, cache: Cache, format_version: int) -> ModelSource:
    if callable(name) or (isinstance(name, str) and is_code_reference(name)):
        code = Code.locate(name, cache, "model.name", format_version)
        factory = UserFactory(code)
        factory.load_callable(cache)
        return ModelSource(code.label, code.fingerprint, factory)
    if not isinstance(name, str):
        raise InputError(f"model.name: {name!r} must be a name, or a function or class that makes the model.")
    if name in BUILT_IN:
        return ModelSource(name, name, BuiltInFactory(name))
    if name.startswith("timm:"):
        timm_factory = TimmFactory(name.removeprefix("timm:"))
        timm_factory.check()
        return ModelSource(name, name, timm_factory)
    if not name.isidentifier() and any(mark in name for mark in (".py", ":", "/")):
        raise InputError(f"model.name: '{name}' must have the form 'file.py:callable' or 'package.module:callable'.")
    if name not in list_torchvision_names():
        suggestion = format_suggestion(name, [*BUILT_IN, *list_torchvision_names()])
        raise InputError(
            f"model.name: '{name}' is neither built in ({', '.join(BUILT_IN)}) nor torchvision's. {suggestion}"
        )
    return ModelSource(name, name, TorchvisionFactory(name))
