"""A model that is ready to generate: it reads prompts in chunks, and then samples a token at a time."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from k3jax.data.images import MAX_PATCHES, MERGE, Picture
from k3jax.data.patches import pack
from k3jax.data.rows import Item
from k3jax.errors import UserError
from k3jax.generation.memories import Memories, memory_shapes
from k3jax.generation.options import MAX_CAPACITY, Options, check_whole
from k3jax.generation.origin import in_memory, saved
from k3jax.generation.parts import largest_first, loading_peak, take_apart, wanted_arrays
from k3jax.generation.prefill import cut_into_chunks, default_chunk_tokens, host_chunk
from k3jax.generation.programs import Programs, Setting
from k3jax.generation.prompts import Encoded, Encoder, Prompt
from k3jax.generation.rollout import Rollout, tell_apart, with_prompt
from k3jax.generation.sampling import Sampling
from k3jax.generation.sharding import GROUPS, advise_devices, make_mesh
from k3jax.generation.state import State, Text
from k3jax.model.decoder import Model
from k3jax.parallel.hosts import Result, check_same_on_all_hosts, on_all_hosts
from k3jax.parallel.room import check_room, shard_bytes
from k3jax.tokenizers import Tokenizer, load_tokenizer
from k3jax.training.kernels import check_kernels

OnToken = Callable[[int, int, str], object]  # of a text's number, its new token, and the characters that this completes


class Generation(NamedTuple):
    """What one call added to each text."""

    texts: list[str]  # empty without a tokenizer
    tokens: list[list[int]]  # with the stop token, if one came
    log_probs: list[list[float]]  # under the model itself, before temperature, top-k and top-p
    ended: list[bool]
    state: State


class Generator:
    """Holds its own copy of the weights. On several hosts, all make the same calls and get the same results."""

    def __init__(
        self,
        model: Model | str | os.PathLike[str],
        *,
        tokenizer: Tokenizer | str | os.PathLike[str] | None = None,
        dtype: str | None = None,
        devices: Sequence[jax.Device] | None = None,
        group_size: int | None = None,
        chunk_tokens: int | None = None,
        max_patches: int | None = None,
    ) -> None:
        origin = in_memory(model, dtype) if isinstance(model, Model) else saved(os.fspath(model), dtype)
        self._blueprint, self._read_arrays = origin.blueprint, origin.read
        config, devices = origin.blueprint.config, origin.devices if devices is None else list(devices)
        mesh = make_mesh(config, devices, group_size)
        self._setting = Setting(config, origin.blueprint.compute, mesh)
        self._wanted = largest_first(wanted_arrays(origin.blueprint, mesh))
        peak, advice = loading_peak(self._wanted), advise_devices(config, mesh)
        self._together(lambda: check_room(peak, mesh.local_devices, "while they load, the weights", advice))
        max_patches = origin.max_patches if max_patches is None else max_patches
        if chunk_tokens is not None:
            check_whole("chunk_tokens", chunk_tokens, 1, MAX_CAPACITY)
        check_whole("max_patches", max_patches, MERGE**2, MAX_PATCHES)
        if not isinstance(tokenizer, Tokenizer):
            tokenizer = origin.tokenizer() if tokenizer is None else load_tokenizer(os.fspath(tokenizer))
        self.tokenizer, self._chunk_tokens = tokenizer, chunk_tokens
        self._encoder = Encoder(config, tokenizer, max_patches)
        if isinstance(model, Model):
            _ = self.programs  # now, as training may go on to reuse the model's buffers

    @functools.cached_property
    def programs(self) -> Programs:
        """Saved weights are read only now, so that bad input need not wait for them."""
        config, compute, mesh = self._setting
        checked = Setting(config, check_kernels(config, compute), mesh)
        arrays = self._together(lambda: self._read_arrays(self._wanted))
        return Programs(checked, take_apart(self._blueprint, arrays, mesh))

    def read(self, prompts: str | Iterable[Prompt], state: State | None = None, capacity: int | None = None) -> State:
        """The state after these prompts, without sampling."""
        return self.generate(prompts, state=state, capacity=capacity, max_tokens=0).state

    def generate(
        self,
        prompts: str | Iterable[Prompt] | None = None,
        *,
        state: State | str | os.PathLike[str] | None = None,
        on_token: OnToken | None = None,
        **settings: Any,
    ) -> Generation:
        """Continues each of the state's texts, or new ones, with its prompt and then with samples.

        `settings` are the fields of `Options`.
        """
        options = Options(**settings)
        if state is not None and not isinstance(state, State):
            state = self._together(functools.partial(State.load, state))
        encoded = self._together(functools.partial(self._encode, prompts, state))
        before = state.texts if state else (Text(),) * len(encoded)
        texts = [with_prompt(text, prompt, options.seed) for text, prompt in zip(before, encoded, strict=True)]
        needed = max(len(text.tokens) + (0 if text.ended else options.max_tokens) for text in texts)
        capacity = options.choose_capacity(int(needed), state.capacity if state else None)
        given = [x for x in state.arrays.values() if isinstance(x, jax.Array)] if state else []
        held = sum(map(shard_bytes, self._wanted.values())) + sum(map(shard_bytes, given))
        shapes, stop = memory_shapes(self._setting, len(texts), capacity, held), self._stop_tokens(options)
        if self._setting.mesh.is_multi_process:
            checksum = hash(tuple(text.digest for text in texts))
            check_same_on_all_hosts(vars(options) | {"stop": stop, "the texts' checksum": checksum})
        if state:
            self._check_own(state)

        memories = Memories(self.programs, shapes, state)
        lengths = self._by_group([len(text.tokens) for text in before])
        longest = max(len(prompt.tokens) for prompt in encoded)
        chunk_tokens = self._chunk_tokens or default_chunk_tokens(self._setting.mesh, longest)
        for chunk in cut_into_chunks(encoded, lengths, chunk_tokens, self._features):
            memories.read(*chunk)
        if options.max_tokens:  # texts that are only read may yet come to differ
            texts = tell_apart(texts)
        rollouts = [Rollout(text, self.tokenizer, stop) for text in texts]
        self._decode(memories, rollouts, options, on_token)
        after = tuple(rollout.text for rollout in rollouts)
        return Generation(
            ["".join(rollout.pieces) for rollout in rollouts],
            [rollout.tokens for rollout in rollouts],
            [rollout.log_probs for rollout in rollouts],
            [rollout.ended for rollout in rollouts],
            State(after, capacity, self.programs.fingerprint, self._blueprint.dtype, memories.arrays),
        )

    def _decode(self, memories: Memories, rollouts: list[Rollout], options: Options, on_token: OnToken | None) -> None:
        sampling = Sampling.of(options, self._setting.config.vocab_size)
        for _ in range(options.max_tokens):
            active = self._by_group([not rollout.ended for rollout in rollouts])
            if not active.any():
                break
            keys = b"".join(rollout.key for rollout in rollouts).ljust(8 * active.size)
            drawn = self.programs.sample(memories.logits, np.frombuffer(keys, "<u4").reshape(-1, 2), sampling)
            texts, lengths = np.indices(active.shape)[1], self._by_group([rollout.length for rollout in rollouts])
            # The devices read the new tokens while the host spells them.
            memories.read(drawn[0], None, host_chunk(texts.ravel(), lengths.ravel(), active.ravel(), 1))
            tokens, log_probs = (np.asarray(x).tolist() for x in drawn)
            for row in np.flatnonzero(active).tolist():
                if math.isnan(log_probs[row]):
                    raise UserError(
                        f"the model's logits are not finite after {rollouts[row].length:,} tokens of text {row}"
                    )
                piece = rollouts[row].add(tokens[row], log_probs[row])
                if on_token:
                    on_token(row, tokens[row], piece)

    def _encode(self, prompts: str | Iterable[Prompt] | None, state: State | None) -> list[Encoded]:
        if prompts is None:
            prompts = [""] * len(state.texts) if state else []
        encoded = self._encoder.encode_all(prompts)
        if state and len(encoded) != len(state.texts):
            raise UserError(
                f"the state holds {len(state.texts)} texts; give no prompt or one for each (got {len(encoded)})"
            )
        if not encoded:
            raise UserError("give a prompt, or a state to continue")
        if not state and not all(lengths := [len(prompt.tokens) for prompt in encoded]):
            raise UserError(f"prompt {lengths.index(0)} is empty; the model needs a first token")
        return encoded

    def _stop_tokens(self, options: Options) -> set[int]:
        if options.stop is None:
            return {self.tokenizer.end_of_document} if self.tokenizer else set()
        return set(self._encoder.checked(np.array(list(options.stop), object)).tolist())

    def _check_own(self, state: State) -> None:
        if state.dtype != self._blueprint.dtype:
            raise UserError(f"the state was computed in {state.dtype}, not {self._blueprint.dtype}; give that dtype")
        if state.fingerprint != self.programs.fingerprint:
            raise UserError(
                f"the state belongs to another model or checkpoint (weights {state.fingerprint}, not "
                f"{self.programs.fingerprint}); name that one, or give its texts again as prompts"
            )

    def _together(self, function: Callable[[], Result]) -> Result:
        """Hosts wait for each other after it, and share its errors."""
        return on_all_hosts(function) if self._setting.mesh.is_multi_process else function()

    def _by_group(self, values: Sequence[int]) -> np.ndarray:
        """One for each text, as [groups, texts of a group]. Zeros fill the last groups."""
        groups = self._setting.mesh.shape[GROUPS]
        return np.array([*values, *[0] * (-len(values) % groups)], np.int32).reshape(groups, -1)

    def _features(self, picture: Picture) -> Float[np.ndarray, "T D"]:
        quads = np.asarray(self.programs.features(pack([[Item(0, picture)]], picture.tokens)))
        return quads[:: picture.grid[0]][: picture.tokens]
