"""Exposes a Python environment's headers, nanobind and interpreter as a repository."""

_REMEDY = "Run `make bazel`, or set FMHA_PYTHON to a Python with pyproject.toml's build requirements."

# Without the site module, an editable install cannot redirect imports to its own extension.
_LAUNCHER = """#!/bin/sh
PYTHONPATH={path} exec {python} -S -B "$@"
"""

def _quoted(text):
    return "'" + text.replace("'", "'\\''") + "'"

def _setting(ctx, variable, made_by_make):
    """Returns the variable's value, or else what `make` has set up, or else None."""
    default = ctx.workspace_root.get_child(made_by_make)
    ctx.watch(default)
    return ctx.getenv(variable) or (str(default) if default.exists else None)

def _python_environment(ctx):
    python = _setting(ctx, "FMHA_PYTHON", ".venv/bin/python") or "python3"
    header_root = _setting(ctx, "FMHA_HEADER_ROOT", "build/wheels/headers")
    script = ctx.path(Label("//bazel:locate.py"))
    ctx.watch(script)
    result = ctx.execute([python, script] + ([header_root] if header_root else []))
    if result.return_code:
        fail("{}: {}\n{}".format(python, result.stderr.strip(), _REMEDY))
    found = json.decode(result.stdout)
    for name, folder in found["folders"].items():
        ctx.symlink(folder, name)
    launcher = _LAUNCHER.format(path = _quoted(found["path"]), python = _quoted(found["python"]))
    ctx.file("python.sh", launcher, executable = True)
    ctx.symlink(Label("//bazel:python_environment.BUILD"), "BUILD.bazel")

python_environment = repository_rule(
    implementation = _python_environment,
    environ = ["PATH"],
    local = True,
)
