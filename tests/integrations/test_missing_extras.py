import pytest

TOOLS = {
    "ray": "ray",
    "accelerate": "accelerate",
    "drytorch": "drytorch",
    "keras": "keras",
    "lightning": "lightning",
    "sb3": "stable_baselines3",
    "transformers": "transformers",
}


@pytest.mark.parametrize("extra", TOOLS)
def test_the_error_names_the_install_command(extra, script):
    code = f"""
        import sys
        sys.modules[{TOOLS[extra]!r}] = None  # As if it were not installed.
        import steptally.integrations.{extra}
    """
    _, error = script(code).finish(status=1)
    assert f'pip install ".[{extra}]"' in error.splitlines()[-1]


def test_the_light_adapters_import_no_heavy_package(script):
    code = """
        import sys
        import steptally
        assert "steptally.integrations" not in sys.modules
        import steptally.integrations.logging, steptally.integrations.tensorboard
        assert not {"numpy", "torch", "tensorboard", "matplotlib"} & set(sys.modules)
    """
    script(code).finish()
