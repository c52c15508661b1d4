"""Named things that users can add to, and the checking of the arguments that a file gives them."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from detlab.utils.errors import DetlabError, suggest

Factory = Callable[..., Any]
SUPPLIED = ("channels", "inputs", "classes", "activation")  # by the builder, to whichever factory names them


class Registry:
    """Factories by name. Case and underscores do not count: `LeakyReLU` finds `leaky_relu`.

    The `fallbacks` are not listed, and leave their names free: a plug-in that takes one is used in its place.
    """

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.fallbacks: dict[str, Factory] = {}
        self._factories: dict[str, Factory] = {}
        self._names: dict[str, str] = {}

    def check_names(self, *names: str) -> None:
        for name in names:
            if not (isinstance(name, str) and name.isidentifier()):
                raise DetlabError(
                    f"Give the {self.kind} a name of letters, digits and underscores, "
                    f'as in register_{self.kind}("mine"), not {name!r}.'
                )

    def add(self, factory: Factory, name: str, *aliases: str) -> None:
        parameters_of(factory)  # a fault in its annotations belongs to the line that registers it
        for spelling in (name, *aliases):
            taken = self._names.get(_folded(spelling))
            if taken and _origin(self._factories[taken]) != _origin(factory):  # a notebook may run a cell twice
                raise DetlabError(f"The {self.kind} name '{spelling}' is taken. Register yours under another.")
            self._names[_folded(spelling)] = name
        self._factories[name] = factory

    def name_of(self, spelling: str) -> str | None:
        """Return the registered name that `spelling` stands for, if there is one."""
        folded = _folded(spelling)
        return self._names.get(folded) or next((name for name in self.fallbacks if _folded(name) == folded), None)

    def find(self, spelling: str) -> str:
        """Return the registered name that `spelling` stands for, or raise an error that suggests one."""
        if name := self.name_of(spelling):
            return name
        advice = suggest(spelling, [*self, *self.fallbacks], most=40)
        raise DetlabError(f"Unknown {self.kind} '{spelling}'. {advice} Load your own with --plugin FILE.py.")

    def __getitem__(self, name: str) -> Factory:
        return self._factories[name] if name in self._factories else self.fallbacks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._factories)


def parameters_of(factory: Factory) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(factory, eval_str=True).parameters
    return {name: p for name, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def bind(name: str, factory: Factory, positional: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments by name, checked against the factory's annotations.

    Plain defaults are written in, so that a stored model does not change when a default does.
    """
    parameters = {key: p for key, p in parameters_of(factory).items() if key not in SUPPLIED}
    if len(positional) > len(parameters):
        raise DetlabError(f"Too many arguments for {name}, which takes {', '.join(parameters) or 'none'}.")
    given = dict(zip(parameters, positional, strict=False))
    for key in keywords:
        if key in given:
            raise DetlabError(f"{name} is given '{key}' twice.")
        if key not in parameters:
            raise DetlabError(f"{name} has no argument '{key}'. {suggest(key, [*parameters]) or 'It takes none.'}")
    given |= keywords

    bound = {}
    for key, parameter in parameters.items():
        if key in given:
            try:
                bound[key] = TypeAdapter(_type_of(parameter)).validate_python(given[key])
            except PydanticUserError as error:
                raise DetlabError(f"{name}: {key} cannot be set from text. Annotate it with a plain type.") from error
            except ValidationError as error:
                raise DetlabError(f"{name}: {key} is {given[key]!r}. {error.errors()[0]['msg']}.") from error
        elif parameter.default is parameter.empty:
            raise DetlabError(f"{name} needs the argument '{key}'. (A channel count must be named `channels`.)")
        elif isinstance(parameter.default, int | float | str):
            bound[key] = parameter.default
    return bound


def call(factory: Factory, arguments: Mapping[str, Any], **supplied: Any) -> Any:
    """Call `factory` with its arguments, and with those of `supplied` that it asks for."""
    wanted = parameters_of(factory)
    return factory(**arguments, **{key: value for key, value in supplied.items() if key in wanted})


def _type_of(parameter: inspect.Parameter) -> Any:
    """Return a parameter's annotation, or else the type that its default suggests."""
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    by_default: dict[type, Any] = {bool: bool, float: float, str: str}
    return by_default.get(type(parameter.default), Any)


def _folded(name: str) -> str:
    return name.lower().replace("_", "")


def _origin(factory: Factory) -> tuple[str, str | None]:
    return factory.__module__, getattr(factory, "__qualname__", None)
