import unicodedata

import pytest
import sacrebleu
import torch
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

from tests.support import trainer
from toolkit.metrics import Scored
from toolkit.metrics.recorder import Recorder, merged
from toolkit.tasks import Classification

# (prediction, reference)
ENGLISH = [
    ("The cats weren’t running—they sat, in 2020.", "The cat wasn’t running — it sat, in 2020."),  # noqa: RUF001
    ("“Snake_case” names &amp; 3.5% of well-known ties", "“snake case” naming & 3.5% of well known ties…"),
    ("I ❤️ it: 1️⃣ don\u02bct add ½ m² of Brand™\n", "I love it: 1 don't add a half m of brand"),
    ("", "Nothing was said."),
]
CHINESE = [
    ("我们明天去学校。", "我们今天去学校。"),
    ("他说“iPhone 15很好用”", "他说“iPhone 15不好用”"),
    ("好的OK—2020.", "OK—2020."),
]
UNSPACED = {
    "japanese": ("私は明日学校へ行きます。", "私は今日学校へ行きます。"),
    "thai": ("พรุ่งนี้เราไปโรงเรียน", "วันนี้เราไปโรงเรียน"),
    "khmer": ("ខ្ញុំទៅផ្សារថ្ងៃនេះ", "ខ្ញុំទៅសាលារៀនថ្ងៃនេះ"),
    "lao": ("ມື້ອື່ນຂ້ອຍໄປໂຮງຮຽນ", "ມື້ນີ້ຂ້ອຍໄປໂຮງຮຽນ"),
    "burmese": ("ကျွန်တော်ဈေးသွားမယ်", "ကျွန်တော်ကျောင်းသွားမယ်"),
}


def score(name, pairs):
    predictions, references = map(list, zip(*pairs, strict=True))
    return Scored([name], texts=True).compute({"prediction": predictions, "reference": references})


def corpus_bleu(pairs, **options):
    predictions, references = zip(*pairs, strict=True)
    return {"bleu": sacrebleu.corpus_bleu(predictions, [references], **options).score}


@pytest.mark.parametrize(
    "pairs",
    [
        ENGLISH,
        [*ENGLISH, ("They flew to 北京 in the spring.", "They went to 北京 in the spring.")],
        [*ENGLISH, ("我们今天去学校。" * 30, "We go to school today.")],
        [("Мы завтра идём в нашу школу.", "Мы сегодня идём в нашу школу.")],
        [("우리는 내일 아침 일찍 학교에 간다.", "우리는 오늘 아침 일찍 학교에 간다.")],
    ],
)
def test_bleu_of_spaced_scripts_is_the_default(pairs):
    assert score("bleu", pairs) == corpus_bleu(pairs)


def test_bleu_of_chinese_is_that_of_the_zh_tokenizer():
    assert score("bleu", CHINESE) == corpus_bleu(CHINESE, tokenize="zh")
    assert score("bleu", [("我们今天去学校。",) * 2])["bleu"] == pytest.approx(100)


@pytest.mark.parametrize("pair", UNSPACED.values(), ids=UNSPACED)
def test_other_unspaced_scripts_count_by_the_letter(pair):
    assert score("bleu", [pair]) == corpus_bleu([pair], tokenize="char")
    assert 30 < score("bleu", [pair])["bleu"] < 90 and 0.5 < score("rouge", [pair])["rouge1"] < 1


def test_bleu_of_a_mixed_set_splits_each_row_by_its_own_script():
    split = [tuple(map(Tokenizer13a(), pair)) for pair in ENGLISH]
    split += [tuple(map(" ".join, pair)) for pair in (CHINESE[0], *UNSPACED.values())]
    assert score("bleu", [*ENGLISH, CHINESE[0], *UNSPACED.values()]) == corpus_bleu(split, tokenize="none")


@pytest.mark.parametrize("pair", ENGLISH)
def test_rouge_of_english_equals_rouge_score(pair):
    expected = RougeScorer(["rougeL", "rouge1", "rouge2"], use_stemmer=True).score(pair[1], pair[0])
    assert score("rouge", [pair]) == {kind: each.fmeasure for kind, each in expected.items()}


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([("bán cá", "bàn cà")], 0),
        ([(unicodedata.normalize("NFD", "BÁN cá"), "bán cá")], 1),
        ([("the cat sat down on the mat",) * 2, ("кот сел",) * 2], 1),
        ([("running кот", "runs кот")], 1),
        ([("काम किताब", "कम किताब")], 0.5),
        ([("ไม่", "ไม้")], 0.5),
        ([("用iPhone拍照", "用 iphone 拍照。")], 1),
    ],
)
def test_rouge_counts_whole_words_with_their_marks(pairs, expected):
    assert score("rouge", pairs)["rouge1"] == expected


def test_exact_match_heeds_case_and_punctuation_but_not_space_at_the_ends():
    pairs = [("a b", "a b"), ("a b", " a b\n"), ("A b", "a b"), ("a b.", "a b"), ("a  b", "a b")]
    assert score("exact_match", pairs) == {"exact_match": 0.4}


# Class 1 has precision 3/4 and recall 3/5, so F1 2/3. Class 0 has 1/3 and 1/2, so F1 2/5.
PREDICTED, TRUE = [1, 1, 1, 1, 0, 0, 0], [1, 1, 1, 0, 1, 1, 0]
BINARY, MACRO = 2 / 3, (2 / 3 + 2 / 5) / 2


@pytest.mark.parametrize(("width", "f1"), [(2, BINARY), (3, MACRO)])
def test_f1_is_binary_by_the_width_of_the_logits(width, f1):
    model = torch.nn.Linear(width, width)
    model.load_state_dict({"weight": torch.eye(width), "bias": torch.zeros(width)})
    rows = [(torch.eye(width)[predicted], true) for predicted, true in zip(PREDICTED, TRUE, strict=True)]
    scored = Scored(["f1", "macro_f1", "accuracy"], texts=False)
    run = trainer({"eval.only": True}, model, Classification(), rows, evals=rows, metrics=[scored])
    found = run.fit()
    assert scored.keys == ["f1", "macro_f1", "accuracy"]
    assert [found[f"eval/validation/{key}"] for key in scored.keys] == pytest.approx([f1, MACRO, 4 / 7])
    assert run.listed["validation"] == {"prediction": PREDICTED, "reference": TRUE}


@pytest.mark.parametrize(
    ("outputs", "f1"),
    [
        ({"logits": torch.eye(2)[PREDICTED]}, BINARY),
        ({"logits": torch.eye(3)[PREDICTED]}, MACRO),
        ({"logits": torch.zeros(7), "predictions": torch.tensor(PREDICTED)}, BINARY),
        ({"predictions": torch.tensor(PREDICTED)}, BINARY),
        ({"predictions": torch.tensor([2, *PREDICTED[1:]])}, (2 / 5 + 1 / 2 + 0) / 3),
        ({"logits": torch.eye(2)[[0] * 7], "targets": torch.zeros(7, dtype=torch.long)}, 0),
    ],
)
def test_f1_from_a_task_of_ones_own_beside_a_rank_without_rows(outputs, f1):
    metrics = [Scored(["f1"], texts=False)]
    idle, busy = Recorder(metrics), Recorder(metrics)
    for place in (0, 7):
        busy.measure({"targets": torch.tensor(TRUE), **outputs}, place)
    assert idle.compute(merged([idle.on_host(), busy.on_host()])) == pytest.approx({"f1": f1})
