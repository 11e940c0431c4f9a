"""The entry point that vLLM calls in each of its processes, whether or not they disaggregate."""

from importlib.util import find_spec

NAME = "AfdlinkConnector"


def register() -> None:
    if find_spec("afd_plugin") is None:
        return
    from afd_plugin import config
    from afd_plugin.connectors import AFDConnectorFactory

    AFDConnectorFactory.register_connector(NAME, "afdlink.vllm_connector", NAME, replace=True)
    # The plugin checks a configuration against this list, which its factory does not extend.
    if NAME not in config.SUPPORTED_AFD_CONNECTORS:
        config.SUPPORTED_AFD_CONNECTORS += (NAME,)
