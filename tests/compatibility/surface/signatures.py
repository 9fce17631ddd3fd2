"""Lines for Python names: classes, their members, and each parameter of a call."""

import inspect

MADE_BY_KVXFER = {"Client", "KVCache", "SetupError", "Transfer"}  # no public constructor
PROTOCOLS = ("__enter__", "__exit__", "__await__")


def literal(value):
    """A default, written so that equal values are equal text."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float) and value.is_integer():
        return repr(int(value))
    return repr(value) if isinstance(value, str | bytes | int | float | None) else "<computed>"


def signature(name, call):
    parameters = inspect.signature(call).parameters.values()
    for position, p in enumerate(parameters):
        kind = p.kind.name.lower().replace("_", "-")
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"api {name}() takes {kind}"
            continue
        place = "-" if p.kind is p.KEYWORD_ONLY else position
        default = "required" if p.default is p.empty else f"default={literal(p.default)}"
        yield f"api {name}({p.name}) position={place} {kind} {default}"
    # Without this line, a new required parameter would pass.
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"api {name}() requires {sum(p.default is p.empty for p in named)}"


def members(name, instance):
    """A field, a slot and a property are all the same to a caller; so is an inherited method."""
    kind = type(instance)
    builtin = [base for base in kind.__mro__ if base.__module__ == "builtins"]
    yield from (f"api {name} is a {base.__name__}" for base in builtin if base is not object)
    yield from (f"api {name} has {each}" for each in PROTOCOLS if hasattr(kind, each))
    for member in dir(instance):
        if member.startswith("_") or any(hasattr(base, member) for base in builtin):
            continue
        value = getattr(instance, member)
        if inspect.isroutine(value):
            on_class = inspect.ismethod(value) and value.__self__ is kind
            yield f"api {name}.{member} {'class method' if on_class else 'method'}"
            yield from signature(f"{name}.{member}", value)
        else:
            yield f"api {name}.{member} attribute"


def module_names(module, instances=()):
    for short in module.__all__:
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        yield f"api {name} {'class' if inspect.isclass(value) else 'function'}"
        if short not in MADE_BY_KVXFER:
            yield from signature(name, value)
        for instance in instances:
            if inspect.isclass(value) and isinstance(instance, value):
                yield from members(name, instance)
