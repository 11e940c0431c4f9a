"""The connector for vllm-project/afd-plugin: its interfaces, around the links that do the work."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from afd_plugin.config import AFDConfig
from afd_plugin.connectors import (
    AFDA2FTransferPayload,
    AFDConnectorBase,
    AFDControlPayload,
    AFDControlPlane,
    AFDDPMetadata,
    AFDTransferContext,
    AFDTransferMetadata,
    AFDTransferState,
    ConnectorExtraInfo,
)
from afd_plugin.connectors.metadata import decode_control_payload, encode_control_payload
from vllm.config import VllmConfig
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from ._errors import InvalidArgument, Unavailable
from ._vllm_links import AttentionLink, Deployment, FfnLink, Options, Received


@dataclass(frozen=True)
class _ExtraInfo(ConnectorExtraInfo):
    options: Options

    @classmethod
    def from_mapping(cls, raw: Mapping[str, Any] | None) -> "_ExtraInfo":
        return cls(Options.parse(raw))

    def to_mapping(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self.options).items() if value is not None}


@dataclass
class _Transfer(AFDTransferState):
    received: Received


class _FfnDpMetadata(AFDDPMetadata):
    """The attention ranks' counts, by which the plugin picks a graph, with the sizes for the FFN ranks' collectives."""

    def __init__(self, counts: torch.Tensor, ffn_rows: list[int]) -> None:
        super().__init__(counts)
        self._ffn = AFDDPMetadata(ffn_rows)

    def sp_local_sizes(self, sequence_parallel_size: int) -> AbstractContextManager[list[int]]:
        sizes: AbstractContextManager[list[int]] = self._ffn.sp_local_sizes(sequence_parallel_size)
        return sizes

    def get_chunk_sizes_across_dp_rank(self) -> list[int] | None:
        sizes: list[int] | None = self._ffn.get_chunk_sizes_across_dp_rank()
        return sizes


class AfdlinkConnector(AFDConnectorBase):
    """Sends each attention rank's hidden states to one FFN rank, and brings the results back."""

    @classmethod
    def parse_extra_config(cls, raw: Mapping[str, Any] | None) -> _ExtraInfo:
        return _ExtraInfo.from_mapping(raw)

    def __init__(
        self, rank: int, local_rank: int, vllm_config: VllmConfig, afd_config: AFDConfig, role_rank: int
    ) -> None:
        super().__init__(rank, local_rank, vllm_config, afd_config, role_rank)
        self.attn_size = afd_config.num_attention_ranks
        self.ffn_size = afd_config.num_ffn_ranks
        options: Options = self.extra_info.options
        options = replace(options, device=options.device or vllm_config.device_config.device_type)
        model = vllm_config.model_config
        deployment = Deployment(
            name=options.group or f"vllm-{afd_config.host}-{afd_config.port}",
            attention_ranks=self.attn_size,
            ffn_ranks=self.ffn_size,
            hidden=model.get_hidden_size(),
            dtype=model.dtype,
            experts=model.get_num_experts(),
            max_tokens=options.max_tokens or vllm_config.scheduler_config.max_num_batched_tokens,
        )
        self._link: AttentionLink | FfnLink
        if afd_config.is_attention_server:
            self._link = AttentionLink(deployment, options, role_rank, dbo_current_ubatch_id)
        else:
            self._link = FfnLink(deployment, options, role_rank)
        self.control_plane = _ControlPlane(self)

    def init_afd_connector(self) -> None:
        self._link.open()

    @property
    def is_initialized(self) -> bool:
        return self._link.is_open

    def close(self) -> None:
        self._link.close()

    def send_attn_output(self, hidden_states: torch.Tensor, context: AFDTransferContext, **kwargs: Any) -> None:
        metadata = context.metadata
        self._attention().send(hidden_states, kwargs.get("router_logits"), metadata.stage_idx, metadata.layer_idx)

    def recv_ffn_output(self, ref_tensor: torch.Tensor, ubatch_idx: int = 0, **kwargs: Any) -> torch.Tensor:
        self._attention().wait(ref_tensor, ubatch_idx)
        return ref_tensor

    def recv_attn_output(self, ubatch_idx: int = 0, **kwargs: Any) -> AFDA2FTransferPayload:
        spec = kwargs.get("routing_spec")
        logits = None if spec is None else (spec.router_logits_width, spec.router_logits_dtype)
        received = self._ffn().receive(ubatch_idx, logits)
        # The runner fills in the layer.
        metadata = AFDTransferMetadata.create_ffn_metadata(layer_idx=0, stage_idx=ubatch_idx, seq_lens=received.rows)
        context = AFDTransferContext(metadata, _Transfer(received))
        return AFDA2FTransferPayload(received.hidden_states, context, received.router_logits)

    def send_ffn_output(self, ffn_output: torch.Tensor, context: AFDTransferContext, **kwargs: Any) -> None:
        if not isinstance(context.states, _Transfer):
            raise InvalidArgument("send_ffn_output takes the context that recv_attn_output returned")
        self._ffn().respond(context.states.received, ffn_output)

    def _attention(self) -> AttentionLink:
        if not isinstance(self._link, AttentionLink):
            raise InvalidArgument("this call is for the attention role, and the connector's is ffn")
        return self._link

    def _ffn(self) -> FfnLink:
        if not isinstance(self._link, FfnLink):
            raise InvalidArgument("this call is for the ffn role, and the connector's is attention")
        return self._link


class _ControlPlane(AFDControlPlane):
    def __init__(self, connector: AfdlinkConnector) -> None:
        self._connector = connector

    def update_state_from_dp_metadata(self, payload: AFDControlPayload) -> None:
        stages = payload.dp_metadata_list.items()
        self._connector._link.expect({stage: own.num_tokens_across_dp_cpu.tolist() for stage, own in stages})

    def send_dp_metadata_list(self, payload: AFDControlPayload) -> None:
        self._connector._attention().announce(encode_control_payload(payload))

    def recv_dp_metadata_list(self) -> AFDControlPayload:
        link = self._connector._ffn()
        was_open = link.is_open
        try:
            payload = decode_control_payload(link.next_step())
        except Unavailable:
            if was_open and not link.is_open:
                # The worker stops its loop by closing the connector, and reports any Exception from it as a failure.
                raise SystemExit from None
            raise
        tp_size = self._connector.vllm_config.parallel_config.tensor_parallel_size
        for stage, own in payload.dp_metadata_list.items():
            counts = own.num_tokens_across_dp_cpu
            rows = link.deployment.rows_across_ffn_dp(counts.tolist(), tp_size)
            payload.dp_metadata_list[stage] = _FfnDpMetadata(counts, rows)
        return payload
