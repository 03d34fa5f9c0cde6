"""Which settings a run gets, and why. Facts go in, and a complete recipe comes out.

Whatever the user gave is kept. The numbered steps below choose the rest, and each builds only on earlier ones. Nothing
here reads a file or a clock, so the same command on the same data gets the same recipe. The same rules hold from 10 kB
of text to 10 GB. Unless a comment says otherwise, they were measured on a CPU, at widths of up to 512 and in runs of up
to two hours: docs/performance.md has the figures.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

from mindling.errors import MindlingError
from mindling.model.config import EXPERT_FLAGS, PRESETS, SHAPE_FLAGS, ModelConfig
from mindling.text import counted, share_or_times, to_two_digits
from mindling.train.options import GRPOOptions, PretrainOptions, SFTOptions, TrainOptions, TuneOptions
from mindling.train.options.facts import DataFacts, MachineKind, Origin, TimeLimit
from mindling.train.options.length import Length

Value = TypeVar("Value")
GIVEN = "As given."
STANDARD_REASON = "As in the standard recipe."
FASTER = "These learn more from each token than the standard ones."
INHERITED = "As in the run that made --model."


@dataclass(frozen=True, kw_only=True)
class Recipe(Length):
    """Each field is named after its flag, and docs/options.md says what it means."""

    shape: ModelConfig
    architecture: str
    max_seq_len: int
    val_fraction: float
    batch_size: int
    micro_batches: int
    """In one update, over all processes."""
    accumulation_steps: int
    optimizer: Literal["adamw", "muon", "lion", "adafactor"]
    learning_rate: float
    embedding_lr_factor: float
    beta1: float
    beta2: float
    eps: float
    muon_momentum: float
    normuon: bool
    zero_init: bool
    schedule: str
    warmup_fraction: float
    warmup_steps: int | None
    decay_fraction: float
    final_lr_fraction: float
    weight_decay: float
    embedding_decay: float
    dropout: float
    token_splitting: float
    token_renaming: float
    packing: bool
    fresh_windows: bool
    prompt_noise: float
    dtype: str
    compile: bool
    num_threads: int
    num_workers: int
    most_passes: float
    """It is no flag. Beyond this many passes, the run would need more data."""
    reasons: Mapping[str, str] = field(compare=False)

    def settings(self) -> dict[str, Any]:
        """By the names of the flags. The shape is spelled out."""
        names = [each.name for each in fields(self) if each.name not in ("shape", "most_passes", "reasons")]
        values = {name: getattr(self, name) for name in names}
        shape = {name: getattr(self.shape, name) for name in (*SHAPE_FLAGS, *EXPERT_FLAGS) if name in self.reasons}
        return shape | values


def choose(
    options: TrainOptions, data: DataFacts, machine: MachineKind, origin: Origin, time: TimeLimit | None = None
) -> Recipe:
    """A run that trains its own tokenizer makes these two calls itself, and trains it in between."""
    draft = begin(options, data, machine, origin, time)
    return finish(draft, text_tokens(data, draft.shape))


def begin(
    options: TrainOptions,
    data: DataFacts,
    machine: MachineKind,
    origin: Origin,
    time: TimeLimit | None = None,
    kept: Mapping[str, Any] | None = None,
) -> "Draft":
    """`kept` is what a resumed run's checkpoint has settled, beyond what its config.toml has put into `options`."""
    named = {name: value for name, value in vars(options).items() if value is not None}
    draft = Draft(options, named | dict(kept or {}), data, machine, origin, time)
    work = _work(draft)  # 1
    draft.shape = _shape(draft, work)  # 2
    draft.planned_passes = _planned_tokens(draft, draft.shape, work) / text_tokens(data, draft.shape)
    _architecture(draft)  # 2
    _context(draft)  # 3
    _passes(draft, work)  # 4
    _held_out_share(draft)  # 5
    return draft


def finish(draft: "Draft", tokens_a_pass: float) -> Recipe:
    _optimizer_and_schedule(draft)  # 6
    updates = _update_size(draft, tokens_a_pass)  # 7
    rate = _rates(draft, updates)  # 8
    _against_reciting(draft, updates, tokens_a_pass, rate)  # 9
    _use_of_the_machine(draft, updates)  # 10
    shape = replace(draft.shape, max_position_embeddings=draft.context)
    most_passes = _most_passes_of_model(draft, tokens_a_pass)
    return Recipe(shape=shape, most_passes=most_passes, reasons=draft.reasons, **draft.values)


@dataclass
class Draft:
    """The facts, and the part of the recipe that has been chosen so far."""

    options: TrainOptions
    given: Mapping[str, Any]
    data: DataFacts
    machine: MachineKind
    origin: Origin
    time: TimeLimit | None
    shape: ModelConfig = PRESETS["26m"]
    planned_passes: float = 1.0
    """An estimate, from before the architecture is known. Step 4 has the last word."""
    values: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    def set(self, name: str, value: Value, reason: str) -> Value:
        """Returns the value that holds, which is the given one if there is one."""
        assert name not in self.values, f"{name} is chosen twice"
        self.values[name] = self.given.get(name, value)
        self.reasons[name] = GIVEN if name in self.given else reason
        return self.values[name]  # type: ignore[no-any-return]

    @property
    def context(self) -> int:
        return int(self.values["max_seq_len"])

    @property
    def positions(self) -> int:
        """Of one update."""
        return int(self.values["micro_batches"] * self.values["batch_size"] * self.context)

    @property
    def fits_text(self) -> bool:
        return self.options.fit_to_data and self.options.stage != "distill" and self.is_on_text

    @property
    def has_new_student(self) -> bool:
        """It starts from random weights, as in pretraining, and so learns fastest in the same way."""
        return self.options.fit_to_data and self.options.stage == "distill" and self.origin.shape is None

    @property
    def pretrains_own_model(self) -> bool:
        return self.fits_text and not self.is_from_elsewhere

    @property
    def is_pretrained_here(self) -> bool:
        return self.has_new_student or self.pretrains_own_model

    @property
    def has_many_passes(self) -> bool:
        return self.origin.passes + self.planned_passes > FEW_PASSES

    @property
    def fits_chats(self) -> bool:
        options = self.options
        return options.fit_to_data and isinstance(options, TuneOptions) and options.rows_to_learn_from > 0

    @property
    def is_on_text(self) -> bool:
        return isinstance(self.options, PretrainOptions)

    @property
    def is_from_elsewhere(self) -> bool:
        """Such a model has read far more than this run will, so the run must above all do it no harm."""
        return self.fits_text and self.origin.shape is not None and not self.origin.recipe

    @property
    def is_normed(self) -> bool:
        return bool(self.values["architecture"] == "normed")

    def inherited(self, name: str) -> Any:
        return self.origin.recipe.get(name) if self.fits_text else None


# 1. The work to spend, in floating-point operations.

# Each weight takes two operations for a token in the forward pass, and four in the backward pass.
OPERATIONS_A_WEIGHT = 6
# What a laptop's CPU does in about a quarter of an hour.
CPU_BUDGET = 9e13
# These are estimates from the makers' rates, for a modest device of each kind. None has been measured.
BUDGET_FACTORS = {"cpu": 1, "mps": 4, "xpu": 4, "cuda": 50}
# More passes over the same text teach little that is new.
MOST_PASSES = 30
# A large model learns a text by heart much sooner.
MOST_PASSES_FROM_ELSEWHERE = 3


def _work(draft: Draft) -> float:
    """A small text gets the budget, unless even the largest model that it can fill would have no use for so much."""
    largest = [shape for rung, shape in _ladder(draft) if _is_filled(draft, rung)][-1:] or [_ladder(draft)[0][1]]
    useful = _most_passes(draft) * text_tokens(draft.data, largest[0]) * cost_of_a_token(largest[0])
    return min(_budget(draft), useful)


def _budget(draft: Draft) -> float:
    return CPU_BUDGET * BUDGET_FACTORS[draft.machine.device]


def _most_passes(draft: Draft) -> float:
    return MOST_PASSES_FROM_ELSEWHERE if draft.is_from_elsewhere else MOST_PASSES


def cost_of_a_token(shape: ModelConfig) -> int:
    return OPERATIONS_A_WEIGHT * shape.active_weights


def text_tokens(data: DataFacts, shape: ModelConfig) -> float:
    """Until there is a tokenizer, this is an estimate. It holds within a fifth for English and for Chinese."""
    bytes_a_token = max(1.0, 0.42 * math.log2(shape.vocab_size) - 1.75)
    return max(1.0, data.tokens or data.bytes / bytes_a_token)


# At this width, half of the time goes to matrix products. Half precision speeds those up, and not the rest.
HALF_SPEED_WIDTHS = {"float32": 180, "float16": 400, "bfloat16": 400}


def _tokens_in_time(draft: Draft, shape: ModelConfig) -> float:
    """An estimate, good to about a third."""
    if draft.time is None:
        return math.inf
    share_of_products = shape.hidden_size / (shape.hidden_size + HALF_SPEED_WIDTHS[draft.machine.dtype])
    operations = draft.time.seconds * draft.time.products_per_second * draft.machine.processes * share_of_products
    return operations / cost_of_a_token(shape)


def _planned_tokens(draft: Draft, shape: ModelConfig, work: float) -> float:
    """How many tokens a model of this shape would be trained on."""
    given, text = draft.given, text_tokens(draft.data, shape)
    limits = [_tokens_in_time(draft, shape)]
    if "epochs" in given:
        limits.append(given["epochs"] * text)
    if "max_tokens" in given:
        limits.append(given["max_tokens"])
    if "max_steps" in given:
        rows = given.get("accumulation_steps", STANDARD_MICRO_BATCHES) * given.get("batch_size", STANDARD_ROWS)
        limits.append(given["max_steps"] * rows * given.get("max_seq_len", _context_for(shape)))
    if not given.keys() & {"epochs", "max_tokens", "max_steps", "max_minutes"}:
        unread = text * (1 - draft.origin.passes % 1)
        limits.append(max(unread, work / cost_of_a_token(shape)))
    elif not given.keys() & {"epochs", "max_tokens"}:
        limits.append(_most_passes(draft) * text)
    return float(min(limits))


# 2. The shape, with the vocabulary and the architecture that go with it.

STANDARD = PRESETS["26m"]
# Width, layers and heads. The steps are small, so that a little more text never makes a very different run.
# The heads are wide: in many passes, a model with heads of 32 numbers did not keep its skill of copying names.
RUNGS = (
    *((96, 2, 2), (128, 2, 2), (128, 3, 2), (160, 3, 2), (192, 3, 3), (192, 4, 3), (224, 4, 2), (256, 4, 4)),
    *((256, 5, 4), (288, 5, 3), (320, 5, 5), (320, 6, 5), (384, 6, 6), (384, 7, 6), (448, 7, 7), (448, 8, 7)),
)
# A model is well trained once it has seen this many tokens for each weight of its blocks,
TOKENS_A_WEIGHT = 10
# or the whole text this many times,
MANY_PASSES = 20
# or this many times if it is normed, since it then learns faster. On 1 MB, it did better in 12 passes than in 23.
MANY_NORMED_PASSES = 12
# With more weights than this for each token of the text, it would only recite.
MOST_WEIGHTS_A_TOKEN = 20
# With more, a normed model would learn the text by heart. What works against that was tuned at 12 passes.
FEW_PASSES = 6
# In many passes, the normed architecture won on a text of 170,000 tokens, and lost on one of 45,000.
FEWEST_NORMED_TOKENS = 150_000


def _shape(draft: Draft, work: float) -> ModelConfig:
    """The largest that the text can fill, and that the run can train well."""
    if draft.origin.shape is not None:
        return draft.origin.shape
    ladder = _ladder(draft)
    filled = [(rung, shape) for rung, shape in ladder if _is_filled(draft, rung)]
    trained = [(rung, shape) for rung, shape in filled if _is_well_trained(draft, rung, work)]
    _, shape = trained[-1] if trained else ladder[0]

    if "preset" in draft.given:
        reason = f"As in --preset {draft.given['preset']}."
    elif "hidden_size" in draft.given and draft.is_pretrained_here:
        reason = "These suit the width."
    elif not draft.fits_text:
        reason = STANDARD_REASON
    elif shape is ladder[-1][1]:
        reason = "This is the standard shape, and the largest that a run chooses by itself."
    elif len(trained) == len(filled):
        reason = "A larger model would need more text."
    else:
        reason = "A larger model would be left half trained by a run of this length."
    reasons = dict.fromkeys(SHAPE_FLAGS + (EXPERT_FLAGS if shape.num_experts else ()), reason)
    if draft.origin.vocab_size:
        reasons["vocab_size"] = "The tokenizer has that many tokens."
    elif draft.fits_text:
        reasons["vocab_size"] = "A token is learned only if the text has it often."
    draft.reasons |= {name: GIVEN if name in draft.given else reasons[name] for name in reasons}
    return shape


def largest_shape(options: PretrainOptions, vocab_size: int | None) -> ModelConfig:
    """What a new model would be on endless text. Flags that fit no shape are refused here, before any is read."""
    origin = Origin(vocab_size=vocab_size)
    return _ladder(Draft(options, {}, DataFacts(bytes=1e12), MachineKind(), origin, time=None))[-1][1]


def _architecture(draft: Draft) -> None:
    """It changes none of the work for a token, so the size of the model does not depend on it."""
    text = text_tokens(draft.data, draft.shape)
    renaming_helps = draft.fits_text and text >= FEWEST_NORMED_TOKENS  # A student's text is not varied at all.
    if not draft.machine.can_use_muon:
        draft.set("architecture", "standard", "DeepSpeed cuts up the embedding, which norming would need whole.")
    elif draft.origin.shape is not None:
        stays_normed = draft.pretrains_own_model and draft.origin.is_normed
        draft.set("architecture", "normed" if stays_normed else "standard", "As --model has it.")
    elif "preset" in draft.given:
        draft.set("architecture", "standard", f"As in --preset {draft.given['preset']}.")
    elif draft.is_pretrained_here and (renaming_helps or not draft.has_many_passes):
        draft.set("architecture", "normed", FASTER)
    elif draft.is_pretrained_here:
        reason = "In so many passes over so little text, the standard architecture does better."
        draft.set("architecture", "standard", reason)
    else:
        draft.set("architecture", "standard", STANDARD_REASON)
    if draft.is_normed and draft.origin.shape is None:
        draft.shape = replace(draft.shape, tie_word_embeddings=False, qk_norm=True)
    draft.set("packing", draft.is_normed, FASTER if draft.is_normed else "")


def _is_filled(draft: Draft, shape: ModelConfig) -> bool:
    return shape.block_weights <= MOST_WEIGHTS_A_TOKEN * text_tokens(draft.data, shape)


def _is_well_trained(draft: Draft, shape: ModelConfig, work: float) -> bool:
    text = text_tokens(draft.data, shape)
    passes = MANY_NORMED_PASSES if text >= FEWEST_NORMED_TOKENS else MANY_PASSES
    enough = min(TOKENS_A_WEIGHT * shape.block_weights, passes * text)
    return _planned_tokens(draft, shape, work) >= enough


def _ladder(draft: Draft) -> list[tuple[ModelConfig, ModelConfig]]:
    """The shapes to choose from, smallest first: each as the rules have it, and as the flags change it.

    The choice goes by the first of the two. So a flag for the heads, say, changes the heads and not the width.
    """
    options = draft.options
    if draft.origin.shape is not None:
        return [(draft.origin.shape, draft.origin.shape)]
    assert isinstance(options, PretrainOptions)
    if options.hidden_size and draft.is_pretrained_here and not options.preset:
        rungs = [_rung_of_width(options.hidden_size)]
    elif options.preset or not draft.fits_text:
        rungs = [PRESETS[options.preset_name]]
    else:
        rungs = [*(_rung(*sizes) for sizes in RUNGS), STANDARD]
    rungs = [replace(rung, vocab_size=_vocab_size(draft, rung)) for rung in rungs]
    ladder = []
    for rung in rungs:
        with suppress(MindlingError):  # The given heads do not divide this width.
            ladder.append((rung, options.with_shape_flags(rung)))
    # If they divide none, this raises the error that says so.
    return ladder or [(rungs[-1], options.with_shape_flags(rungs[-1]))]


def _rung(width: int, layers: int, heads: int) -> ModelConfig:
    return ModelConfig(width, layers, heads, intermediate_size=3 * width, num_attention_heads=heads)


def _rung_of_width(width: int) -> ModelConfig:
    if width == STANDARD.hidden_size:
        return STANDARD
    layers = round(1 + (STANDARD.num_hidden_layers - 1) * width / STANDARD.hidden_size)
    # Heads of about 64 numbers, as in the standard shape.
    heads = next((count for count in range(round(width / 64), 0, -1) if width % (16 * count) == 0), 1)
    return _rung(width, layers, heads)


def _vocab_size(draft: Draft, shape: ModelConfig) -> int:
    if draft.origin.vocab_size:
        return draft.origin.vocab_size
    if not draft.fits_text:
        return shape.vocab_size
    # A token is learned only if it is seen often, and a narrow model should not be mostly embedding.
    words = min(256 + draft.data.bytes**0.75 / 18, 32 * shape.hidden_size)
    # But a Chinese character that has no token of its own takes three.
    return min(STANDARD.vocab_size, 64 * math.ceil((words + draft.data.wide_characters) / 64))


# 3. The context.

STANDARD_CONTEXT = 512
# As many positions as a whole standard micro-batch, so that one row never needs more memory than that.
LONGEST_CONTEXT = 8192


def _context(draft: Draft) -> None:
    longest = min(draft.origin.longest_context or LONGEST_CONTEXT, LONGEST_CONTEXT)
    if inherited := draft.inherited("max_seq_len"):
        context, reason = inherited, INHERITED
    elif draft.is_from_elsewhere:
        context = min(STANDARD_CONTEXT, draft.shape.max_position_embeddings)
        reason = "The standard context, as far as the model knows it."
    elif draft.fits_text:
        context, reason = _context_for(draft.shape), "A model with few layers makes little use of a longer context."
    elif longest < max(STANDARD_CONTEXT, draft.data.needed_length) and draft.origin.longest_context:
        context, reason = longest, "The teacher was not trained on a longer context."
    elif draft.data.needed_length > STANDARD_CONTEXT:
        context = min(draft.data.needed_length, longest)
        reason = "The rows are long, and a reply that is cut would lose its end token."
    else:
        context, reason = STANDARD_CONTEXT, STANDARD_REASON
    draft.set("max_seq_len", context, reason)


def _context_for(shape: ModelConfig) -> int:
    return min(STANDARD_CONTEXT, 128 * math.ceil(shape.num_hidden_layers / 2))


# 4. The passes over the data.

# With --prompt_noise each pass is new, so this many times the passes still teach something.
NOISY_PASSES = 3
# With fewer passes, a bot mixes its answers up.
FEWEST_BOT_PASSES = 3
# It gets them even if they take this many budgets.
MOST_BOT_BUDGETS = 4


def _passes(draft: Draft, work: float) -> None:
    for name in ("max_steps", "max_tokens", "max_minutes"):
        draft.set(name, None, "")
    _prompt_noise(draft)
    if draft.given.keys() & {"max_steps", "max_tokens"}:
        draft.set("epochs", None, "")
    elif draft.fits_text:
        _passes_over_text(draft, work)
    elif draft.fits_chats:
        _passes_over_chats(draft)
    else:
        draft.set("epochs", None if "max_minutes" in draft.given else 1, STANDARD_REASON)


def _most_passes_of_model(draft: Draft, text: float) -> float:
    """A normed model learns faster, and so also begins to recite sooner, unless the text is too long for it to hold."""
    if not draft.is_normed:
        return _most_passes(draft)
    tokens_a_weight = text / draft.shape.block_weights
    return min(_most_passes(draft), to_two_digits(MANY_NORMED_PASSES * max(1.0, tokens_a_weight)))


def _passes_over_text(draft: Draft, work: float) -> None:
    text = text_tokens(draft.data, draft.shape)
    most = _most_passes_of_model(draft, text)
    if "max_minutes" in draft.given:
        has_time_to_spare = draft.time is not None and _tokens_in_time(draft, draft.shape) >= most * text
        reason = "There is time for more passes, but they would teach little."
        draft.set("epochs", most if has_time_to_spare else None, reason)
        return
    # A deadline may leave less time than this, but that must not lower the plan: the run has to say that it fell short.
    passes = _planned_tokens(replace(draft, time=None), draft.shape, work) / text
    if draft.is_normed and passes > most:
        passes, reason = most, "In more passes, the model would learn the text by heart."
    elif passes * text * cost_of_a_token(draft.shape) > 1.001 * work:
        reason = "A text of this size is read once, all of it."
        if 0 < draft.origin.passes < 1:
            reason = "This is the part of the text that the model has not read."
    elif work < _budget(draft):
        reason = "More passes over so small a text would teach little."
    else:
        reason = "A small text gets a fixed amount of work, which a recent laptop does in a quarter of an hour."
    draft.set("epochs", to_two_digits(passes), reason)


def _passes_over_chats(draft: Draft) -> None:
    options, data = draft.options, draft.data
    assert isinstance(options, TuneOptions)
    # Few rows need many passes, and a small model needs more than a large one.
    wanted = math.sqrt(options.rows_to_learn_from * (draft.shape.block_weights / 1e6) ** -0.8 / data.rows)
    if draft.values["prompt_noise"]:
        wanted *= NOISY_PASSES
    affordable = _budget(draft) / (text_tokens(data, draft.shape) * cost_of_a_token(draft.shape))
    if data.has_fixed_answers:
        affordable = max(affordable, min(FEWEST_BOT_PASSES, MOST_BOT_BUDGETS * affordable))
    if "max_minutes" in draft.given:  # The user has said how much work it may be.
        affordable = math.inf

    passes = max(1, round(min(wanted, affordable)))
    if wanted > 1.5 * passes:
        reason = f"This fits a fixed amount of work. With more time, --epochs {round(wanted)} would serve better."
    else:
        reason = f"This suits {counted(round(data.rows), 'row')} and a model of this size."
    draft.set("epochs", passes, reason)


def _prompt_noise(draft: Draft) -> None:
    is_small = draft.shape.block_weights <= STANDARD.block_weights
    is_of_use = draft.data.has_fixed_answers and draft.data.questions_may_vary
    noise = 0.2 if draft.fits_chats and is_of_use and is_small else 0.0
    reason = "The answers are fixed, and a small model would learn the questions' wordings by heart."
    draft.set("prompt_noise", noise, reason if noise else "")


# 5. The share of the data to hold out.

STANDARD_HELD_OUT = 0.02
# Fewer chats than this are facts to be taught, more than a sample to be measured.
FEWEST_CHATS_TO_HOLD_OUT = 1000


def _held_out_share(draft: Draft) -> None:
    options, data = draft.options, draft.data
    is_few = isinstance(options, SFTOptions) and data.rows < FEWEST_CHATS_TO_HOLD_OUT
    needs_every_row = is_few or (data.has_fixed_answers and not data.answers_repeat)
    if draft.fits_chats and needs_every_row and not (options.val_path or data.has_split or options.patience):
        reason = "A held-out row would be an answer that is never taught. --val_path would measure the model."
        draft.set("val_fraction", 0.0, reason)
    elif isinstance(options, GRPOOptions):
        draft.set("val_fraction", 0.1, "A reward is noisy, so measuring it takes many prompts.")
    elif (inherited := draft.inherited("val_fraction")) is not None:
        draft.set("val_fraction", inherited, INHERITED)
    else:
        draft.set("val_fraction", STANDARD_HELD_OUT, STANDARD_REASON)


# 6. The optimizer, and the course of its learning rate.


def _optimizer_and_schedule(draft: Draft) -> None:
    inherited = draft.inherited("optimizer")
    wants_muon = draft.is_pretrained_here and inherited in (None, "muon")
    if wants_muon and not draft.machine.can_use_muon:
        optimizer = draft.set("optimizer", "adamw", "DeepSpeed cuts up the matrices that Muon would need whole.")
    elif inherited:
        optimizer = draft.set("optimizer", inherited, INHERITED)
    elif wants_muon:
        optimizer = draft.set("optimizer", "muon", "Muon learns most from each token.")
    else:
        optimizer = draft.set("optimizer", "adamw", STANDARD_REASON)
    draft.set("eps", 1e-8, STANDARD_REASON)

    is_muon = optimizer == "muon"
    reason = "This suits Muon." if is_muon else STANDARD_REASON
    draft.set("beta1", 0.8 if is_muon else 0.9, reason)
    # Its decay spares half of the weights, which is too gentle to keep a model from reciting.
    is_refined = is_muon and draft.is_normed and not draft.has_many_passes
    draft.set("normuon", is_refined, FASTER if is_refined else "")
    is_new = draft.origin.shape is None
    draft.set("zero_init", is_muon and is_new, reason if is_new else "")

    if inherited := draft.inherited("schedule"):
        schedule = draft.set("schedule", inherited, INHERITED)
    elif draft.is_pretrained_here:
        schedule = draft.set("schedule", "flat", "A rate that stays high for longer learns more in the same time.")
    else:
        schedule = draft.set("schedule", "cosine", STANDARD_REASON)
    is_flat = schedule == "flat"
    reason = "The rate falls in a straight line, almost to zero." if is_flat else STANDARD_REASON
    draft.set("decay_fraction", 0.6, reason if is_flat else "")
    draft.set("final_lr_fraction", 0.02 if is_flat else 0.1, reason)


# 7. The size of an update.

STANDARD_MICRO_BATCHES = 4
STANDARD_ROWS = 16
# The standard size suits gigabytes. On a small file it would make a handful of updates, too few to learn from.
FEWEST_UPDATES = 200
FEWEST_TUNING_UPDATES = 600
FEWEST_UPDATES_A_PASS = 50
# A Muon step costs as much as this many tokens for each unit of the model's width.
MUON_STEP_TOKENS = 3


def _update_size(draft: Draft, tokens_a_pass: float) -> float:
    """Returns the number of updates that the run will make."""
    given, processes, options = draft.given, draft.machine.processes, draft.options
    epochs, max_tokens, max_steps = (draft.values[name] or math.inf for name in ("epochs", "max_tokens", "max_steps"))
    tokens = min(epochs * tokens_a_pass, max_tokens, _tokens_in_time(draft, draft.shape))
    rows, reason = _rows_of_an_update(draft, tokens, tokens_a_pass)

    # Accumulation gives way first: fewer micro-batches cost no speed, and smaller ones do.
    most_rows = given.get("batch_size", _rows_of_a_micro_batch(draft))
    if "accumulation_steps" in given:
        micro_batches = given["accumulation_steps"] * processes
    elif rows is None:
        micro_batches = math.ceil(STANDARD_MICRO_BATCHES / processes) * processes
    else:
        micro_batches = max(1, round(rows / most_rows / processes)) * processes
    batch_size = most_rows if rows is None else min(most_rows, max(1, round(rows / micro_batches)))
    batch_size = draft.set("batch_size", batch_size, reason)

    if micro_batches * batch_size < options.fewest_rows:
        # More micro-batches, and not larger ones, so that the memory stays as it was.
        micro_batches = math.ceil(options.fewest_rows / batch_size / processes) * processes
        reason = f"An update has to hold {options.fewest_rows} rows."
    elif "accumulation_steps" in given:
        reason = GIVEN
    micro_batches = draft.set("micro_batches", micro_batches, "")
    # A resumed run keeps its micro-batches on any number of processes, so this is never simply the given value.
    draft.values["accumulation_steps"] = math.ceil(micro_batches / processes)
    draft.reasons["accumulation_steps"] = reason
    return min(max_steps, tokens / draft.positions)


def _rows_of_an_update(draft: Draft, tokens: float, tokens_a_pass: float) -> tuple[float | None, str]:
    """None stands for the standard update. `tokens` is infinite if only --max_steps ends the run."""
    given, context = draft.given, draft.context
    is_given = bool(given.keys() & {"batch_size", "accumulation_steps"})
    standard = STANDARD_MICRO_BATCHES * _rows_of_a_micro_batch(draft)
    rows: float | None = None
    reason = STANDARD_REASON

    if inherited := draft.inherited("rows_of_an_update"):
        return inherited, INHERITED
    if (
        math.isfinite(tokens)
        and (draft.values["optimizer"] == "muon" or draft.fits_text)
        and not draft.is_from_elsewhere
    ):
        # A longer run gains from larger updates, and so do longer rows, since the tokens of one row say much the same.
        positions = 1.2 * math.sqrt(tokens * context / 128)
        # So does a wider model, whose Muon step costs more and should be taken less often.
        positions += MUON_STEP_TOKENS * draft.shape.hidden_size
        rows, reason = positions / context, "A longer run and a wider model gain from larger updates."
    if is_given or isinstance(draft.options, GRPOOptions):
        return rows, reason

    if draft.fits_chats or draft.is_from_elsewhere:
        most_positions = tokens / FEWEST_TUNING_UPDATES
    elif draft.fits_text and math.isfinite(tokens):
        most_positions = tokens_a_pass / FEWEST_UPDATES_A_PASS
    elif draft.fits_text:
        most_positions = MOST_PASSES * tokens_a_pass / given.get("max_steps", 1)
    else:
        most_positions = tokens / FEWEST_UPDATES
    if most_positions / context < (standard if rows is None else rows):
        return most_positions / context, "There is little data, and larger updates would be too few to learn from."
    return rows, reason


def _rows_of_a_micro_batch(draft: Draft) -> int:
    """A longer context gets fewer rows, so that the memory stays the same. In GRPO they are replies, and stay."""
    if "max_seq_len" in draft.given or isinstance(draft.options, GRPOOptions):
        return STANDARD_ROWS
    return max(1, min(STANDARD_ROWS, STANDARD_ROWS * STANDARD_CONTEXT // draft.context))


# 8. The learning rate, and how long the optimizer remembers.

# Muon's rules were tuned at this length and this width, and scale from there.
TUNED_UPDATES = 400
TUNED_WIDTH = 192
STANDARD_BETA2 = 0.95
# SFT of a normed model takes this many times AdamW's rate. It was measured at widths of 128 and 256.
NORMED_SFT_FACTOR = 3
STANDARD_POSITIONS = STANDARD_MICRO_BATCHES * STANDARD_ROWS * STANDARD_CONTEXT


def _rates(draft: Draft, updates: float) -> float:
    """Returns the rate that the rules have chosen. Later rules build on that, so a given rate changes nothing else."""
    rate, reason = _learning_rate(draft, updates)
    draft.set("learning_rate", rate, reason)
    draft.set("warmup_steps", None, "")

    optimizer, width = draft.values["optimizer"], draft.shape.hidden_size
    if optimizer == "muon":
        # In the output layer, a step of the same size moves a wider model's logits further.
        if draft.is_normed:
            factor = round(min(1.0, math.sqrt(128 / width)), 2)
        else:  # That layer is the embedding too, which needs a higher rate.
            factor = round(2 * min(1.0, TUNED_WIDTH / width), 2)
        draft.set("embedding_lr_factor", factor, "A wider model's embedding needs a lower rate.")
        # One update for every 40 of the width, within 2% and 20% of the run.
        warmup = round(min(0.2, max(0.02, width / 40 / max(updates, 1))), 3)
        draft.set("warmup_fraction", warmup, "A wider model needs longer to warm up.")
        momentum = round(min(0.95, 1 - 0.15 / _relative_length(updates) ** 0.7), 3)
        draft.set("muon_momentum", momentum, "A longer run can afford to average over more updates.")
    else:
        draft.set("embedding_lr_factor", 1.0, STANDARD_REASON)
        draft.set("warmup_fraction", 0.1, STANDARD_REASON)
        draft.set("muon_momentum", 0.95, "")

    if optimizer == "adamw" and draft.positions < STANDARD_POSITIONS:
        # AdamW averages over about 1 / (1 - beta2) updates. It never gets slower than torch's default.
        beta2 = min(0.999, round(STANDARD_BETA2 ** (draft.positions / STANDARD_POSITIONS), 4))
        draft.set("beta2", beta2, "Small updates are noisy, so AdamW averages over more of them.")
    else:
        draft.set("beta2", STANDARD_BETA2, STANDARD_REASON)
    return rate


def _learning_rate(draft: Draft, updates: float) -> tuple[float, str]:
    options, optimizer = draft.options, draft.values["optimizer"]
    usual = round(options.usual_rate(optimizer), 12)
    narrowness = STANDARD.hidden_size / draft.shape.hidden_size

    if draft.is_from_elsewhere:
        rate = usual * SFTOptions.default_rate / options.default_rate * narrowness**1.5
        return to_two_digits(rate), "A new model's rate would wipe out what this one knows."
    if optimizer == draft.inherited("optimizer"):
        # The model has settled at a low rate. A short run could not settle it again after the full one.
        share = min(1.0, updates * draft.positions / max(1, draft.origin.trained_tokens))
        rate = draft.inherited("learning_rate") * math.sqrt(share)
        if share < 1:
            return to_two_digits(rate), "Lower than in the run that made --model, since this one is shorter."
        return rate, INHERITED
    if optimizer == "muon" and draft.is_normed:
        # Its first weights are larger, and QK-norm keeps it stable, so it bears a high rate for longer.
        return to_two_digits(1.4 * usual * _relative_length(updates) ** -0.15), "A longer run takes a lower rate."
    if optimizer == "muon":
        # A short run has to hurry. One that is ten times as long takes half the rate.
        return to_two_digits(1.2 * usual * _relative_length(updates) ** -0.3), "A longer run takes a lower rate."
    if optimizer == "adamw" and draft.fits_chats:
        is_adapter = bool(draft.given.get("lora_rank"))
        # An adapter's rate depends less on the width.
        rate = usual * narrowness ** (0.5 if is_adapter else 1.5)
        if draft.origin.is_normed and isinstance(options, SFTOptions) and not is_adapter:
            return to_two_digits(NORMED_SFT_FACTOR * rate), "A normed model has large weights, which need large steps."
        return to_two_digits(rate), "A step in each weight moves a wider model further, so the rate suits the width."
    return usual, f"This is the stage's usual rate with {optimizer}."


def _relative_length(updates: float) -> float:
    return max(updates, TUNED_UPDATES) / TUNED_UPDATES


# 9. What keeps the model from reciting its text.


def _against_reciting(draft: Draft, updates: float, tokens_a_pass: float, rate: float) -> None:
    if isinstance(draft.options, GRPOOptions):
        decay, decay_reason = 0.0, "Where all replies get the same reward, decay would only shrink the weights."
    elif draft.values["optimizer"] == "muon":
        decay = round(min(0.05, 0.01 * _relative_length(updates)), 3)
        decay_reason = "Decay keeps the weights from growing, which matters more in a longer run."
    else:
        decay, decay_reason = 0.1, STANDARD_REASON
    embedding_decay = splitting = renaming = dropout = 0.0
    passes = 1.0

    if draft.pretrains_own_model:
        # A weight forgets within 1 / (rate * decay) updates. A cautious rate could not make up for as quick a decay.
        updates_of_two_passes = max(100, 2 * tokens_a_pass / draft.positions)
        rate = max(rate, draft.options.usual_rate(draft.values["optimizer"]) / 2)
        forgetting = to_two_digits(max(0.01, 1 / (rate * updates_of_two_passes)))
        if forgetting > decay or draft.values["optimizer"] != "muon":
            decay = forgetting
            decay_reason = "Decay makes the model forget a passage before it meets it again, so it cannot recite."
        embedding_decay = round(forgetting / 4, 3)  # Less, since a rare token is seldom there to be learned again.

        # Each doubling of the passes calls for more splitting, and from six passes on for dropout too.
        passes = draft.origin.passes + updates * draft.positions / tokens_a_pass
        doublings = math.log2(min(max(passes, 1), 2 * MOST_PASSES))
        can_recite = math.sqrt(min(1.0, draft.shape.block_weights / tokens_a_pass))
        splitting = round(0.05 * max(0, doublings - 1) * can_recite, 2)
        dropout = round(0.04 * max(0, doublings - 2.5) * can_recite, 2)
        if draft.is_normed and draft.has_many_passes:  # Or it would lose the induction heads that it starts with.
            renaming = round(0.4 * can_recite, 2)
            dropout = max(dropout, round(0.07 * can_recite, 2))

    draft.set("weight_decay", decay, decay_reason)
    draft.set("embedding_decay", embedding_decay, decay_reason if embedding_decay else "")
    reason = f"The model will read {share_or_times(passes, 'the text')}, so each pass has to look a little different."
    draft.set("token_splitting", splitting, reason if splitting else "")
    draft.set("token_renaming", renaming, reason if renaming else "")
    needs_new_cuts = passes > 2 and not draft.values["packing"]  # Packing makes new ones anyway.
    draft.set("fresh_windows", needs_new_cuts, reason if needs_new_cuts else "")
    draft.set("dropout", dropout, reason if dropout else "")


# 10. The use of the machine.

# Compiling takes up to a minute, which a run repays from about five minutes on.
LONG_SECONDS = 300
LONG_CPU_OPERATIONS = 3e13
LONG_CUDA_UPDATES = 2000
LONG_CUDA_TOKENS = 50_000_000


def _use_of_the_machine(draft: Draft, updates: float) -> None:
    machine = draft.machine
    if _repays_compiling(draft, updates):
        draft.set("compile", True, "The run is long enough to repay the time for compiling.")
    else:
        draft.set("compile", False, "Compiling would take longer than it saves.")
    reason = "This suits the machine."
    draft.set("num_threads", machine.threads, reason)
    # The machine's facts have taken these two flags into account already.
    draft.values |= {"dtype": machine.dtype, "num_workers": machine.tokenizer_threads}
    draft.reasons["dtype"] = reason if draft.options.dtype == "auto" else GIVEN
    draft.reasons["num_workers"] = reason if draft.options.num_workers is None else GIVEN


def _repays_compiling(draft: Draft, updates: float) -> bool:
    shape, tokens = draft.shape, updates * draft.positions
    seconds = draft.time.seconds if draft.time else math.inf
    if draft.machine.device == "cuda":
        return seconds >= LONG_SECONDS and updates >= LONG_CUDA_UPDATES and tokens >= LONG_CUDA_TOKENS
    if draft.machine.device == "mps":  # torch's compiler for it is young, so the run's own check has the last word.
        is_much_work = tokens * cost_of_a_token(shape) >= BUDGET_FACTORS["mps"] * LONG_CPU_OPERATIONS
        return seconds >= LONG_SECONDS and is_much_work
    # A deep model takes longer to compile. A wide one is nearly all matrix products, which get no faster.
    harder = max(1, shape.hidden_size / 256) ** 2 * max(1, shape.num_hidden_layers / 8)
    fills_its_time = tokens >= 0.99 * _tokens_in_time(draft, shape)
    is_much_work = fills_its_time or tokens * cost_of_a_token(shape) >= harder * LONG_CPU_OPERATIONS
    return draft.machine.device == "cpu" and seconds >= harder * LONG_SECONDS and is_much_work
