"""Describes the public surface as JSON values, without descriptive text, for comparison with the files in `golden/`."""

import inspect
import re
from dataclasses import fields

from prometheus_client.parser import text_string_to_metric_families
from typer.main import get_command

import foreknow
from foreknow import errors
from foreknow.cli.main import create_cli
from foreknow.datafiles.questions import Question
from foreknow_training.datasets.keys import compute_subject_key, compute_text_key, is_held_out

_DESCRIPTIVE_KEYS = {"description", "summary", "title", "example", "examples"}
_PUBLIC_METHODS = ("__init__", "score", "generate", "stream", "verify", "features", "info", "close")
SUBJECTS = [
    *("Marie Curie", "The Beatles", "Vitamin A", "A Tale of Two Cities", "Łódź", "Søren Kierkegaard", "J.R.R. Tolkien"),
    *("C++", "C#", "Apollo Eleven", "Twenty-One Pilots", "3.50", "1,500 metres", "21st Century Fox", "-5", "\u20135"),
    *(".5", "5 million", "12 + 4", "12 - 4", "UK", "United Kingdom", "Serbian language", "東京", "Not Rome", "?!"),
]


def describe_openapi(node, is_property_map=False):
    if isinstance(node, list):
        return [describe_openapi(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        key: describe_openapi(value, key == "properties")
        for key, value in node.items()
        if is_property_map or key not in _DESCRIPTIVE_KEYS
    }


def describe_commands():
    """Return the parameters that `--help` lists for each command."""
    commands = {}
    for name, command in get_command(create_cli()).commands.items():
        context = command.context_class(command, **command.context_settings)
        commands[name] = {
            "/".join(parameter.opts): {
                "kind": parameter.param_type_name,
                "required": parameter.required,
                "repeatable": parameter.multiple,
                "flag": getattr(parameter, "is_flag", False),
                "usage": (parameter.get_help_record(context) or [None])[0],
                "default": str(parameter.default),
                "variable": parameter.envvar
                or (context.auto_envvar_prefix and f"{context.auto_envvar_prefix}_{parameter.name.upper()}"),
            }
            for parameter in command.params
        }
    return commands


def describe_python_api():
    def describe_parameters(function):
        parameters = inspect.signature(function).parameters.values()
        return {
            parameter.name: f"{parameter.kind.name} {parameter.default!r}"
            for parameter in parameters
            if parameter.kind != parameter.VAR_KEYWORD
        }

    classes = (foreknow.Gate, foreknow.Client, foreknow.AsyncClient)
    return {
        "__all__": {name: getattr(foreknow, name).__name__ for name in foreknow.__all__},
        "methods": {
            f"{cls.__name__}.{name}": describe_parameters(getattr(cls, name))
            for cls in classes
            for name in _PUBLIC_METHODS
            if hasattr(cls, name)
        },
        "Limits": {field.name: field.default for field in fields(foreknow.Limits)},
        "error_statuses": {
            cls.code: cls.status for cls in vars(errors).values() if isinstance(cls, type) and "status" in vars(cls)
        },
    }


def describe_metrics(text):
    families = [family for family in text_string_to_metric_families(text) if re.match("foreknow_", family.name)]
    return {
        family.name: {
            "type": family.type,
            "labels": sorted({label for sample in family.samples for label in sample.labels}),
        }
        for family in families
        if not family.name.endswith("_created")
    }


def describe_split():
    questions = {subject: Question(f"What about {subject}?", subject=subject) for subject in SUBJECTS}
    return {
        subject: [compute_subject_key(question), compute_text_key(question), is_held_out(question)]
        for subject, question in questions.items()
    }
