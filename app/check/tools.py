"""Whether a data set's episodes can be played: its template carries them, and a real session begins."""

from collections.abc import Collection, Iterator

from omni.app.check.findings import Findings, Kind
from omni.app.run.stops.unplayable import explained, first_prompts, returned_media, with_all_tools
from omni.datamodules import DatasetSettings
from omni.datamodules.grading.episodes.transcript import as_text
from omni.datamodules.sources import Source
from omni.datamodules.tools.schemas import name_in
from omni.modules.encoding.measuring import MeasuringEncoder
from omni.modules.encoding.tools import probes
from omni.modules.encoding.tools.round_trip import round_trip
from omni.modules.errors import OmniError
from omni.modules.types.prompts import MediaPart, Prompt

_TITLES = {"bridge": "between turns", "calls": "calls"}


class ToolCheck:
    """Tries the tools and the environment of one data set, without weights, and adds a finding for what fails."""

    def __init__(
        self, findings: Findings, encoder: MeasuringEncoder, source: Source, settings: DatasetSettings, title: str
    ) -> None:
        self.opening = ""  # what the environment has added to a prompt, once `lines` has tried it
        self._findings = findings
        self._encoder = encoder
        self._source = source
        self._environment = getattr(settings.environment, "name", None)
        self._media = returned_media(settings.tools)
        self._title = title

    def lines(self, media_kinds: Collection[str]) -> Iterator[str]:
        """Make the trials, and say what came of them. `media_kinds` are those that the data set's rows have."""
        if self._source.toolbox is None or not (prompts := first_prompts(self._source)):
            return
        options = with_all_tools(prompts)
        names = ", ".join(map(name_in, options.get("tools") or ())) or "none"
        yield f"\nEpisodes of {self._title}. Tools: {names}. Environment: {self._environment or 'none'}."
        self._check_media(media_kinds)
        if not self._source.runs_tools:  # supervised rows have been encoded whole
            return
        yield from self._proofs(options)
        yield from self._session(prompts[0])

    def _check_media(self, media_kinds: Collection[str]) -> None:
        present = {*media_kinds, "audio"} if "video" in media_kinds else media_kinds  # a video may have a sound track
        for kind, name in self._media.items():
            if kind not in present:
                text = f"no row has any {kind}, so every call of `{name}` fails. Give this data set `tools` of its own."
                self._findings.add(Kind.DOUBTFUL_TOOLS, self._title, text)

    def _proofs(self, options: dict[str, object]) -> Iterator[str]:
        """A kind of media that fails is an error if a built-in tool returns it. The user's own may never do so."""
        family = self._encoder.family
        needed = set(self._media)
        taken = {kind for kind, part in probes.MEDIA.items() if family.placeholder(part)}
        for proof in round_trip(family, options, {"text", *needed, *taken}):
            title = _TITLES.get(proof.name, f"{proof.name} results")
            yield f"  {title + ':':<15} {'FAILS' if proof.fault else 'ok, ' + proof.detail}"
            if proof.remark:
                yield f"  {'':<15} {proof.remark}"
            if proof.fault:
                kind = Kind.DOUBTFUL_TOOLS if proof.name in taken - needed else Kind.UNPLAYABLE
                self._findings.add(kind, self._title, explained(proof, self._media))

    def _session(self, prompt: Prompt) -> Iterator[str]:
        assert prompt.toolbox is not None
        session = prompt.toolbox.open(prompt, seed=0)
        try:
            reset = session.reset()()
        finally:
            session.close()()
        if reset.fault is not None:
            yield f"  {'session:':<15} FAILS"
            self._findings.add(Kind.UNPLAYABLE, prompt.id, f"{reset.fault.rstrip('.')}. Mend it, or the row.")
            return
        opening = tuple(part for message in reset.messages for part in message.parts)
        self.opening = as_text(opening)
        yield f"  {'session:':<15} ok, opened, reset and closed for {prompt.id}"
        yield from self._lengths(prompt, opening)

    def _lengths(self, prompt: Prompt, opening: tuple[str | MediaPart, ...]) -> Iterator[str]:
        try:
            shown = len(self._encoder.encode(prompt.messages, prompt.template_kwargs) or ())
            bare = len(self._encoder.encode(prompt.messages, {**prompt.template_kwargs, "tools": None}) or ())
        except OmniError:  # the row has a finding of its own
            return
        if shown > bare:
            yield f"  The tools' descriptions are {shown - bare:,} of that prompt's {shown:,} tokens."
        if not opening:
            return
        try:
            length = len(self._encoder.encode_with_opening(prompt.messages, opening, prompt.template_kwargs) or ())
        except OmniError as error:
            self._findings.add(Kind.UNPLAYABLE, prompt.id, f"with what the environment's reset returns, {error}")
            return
        yield f"  The environment adds {length - shown:,} tokens to it, which the lengths below leave out."
        if length >= self._encoder.family.settings.context_length > shown:
            text = f"with what the environment adds, it has {length} tokens. Raise model.policy.context_length."
            self._findings.add(Kind.TOO_LONG, prompt.id, text)
