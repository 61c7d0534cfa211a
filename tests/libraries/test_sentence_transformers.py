import datasets
import sentence_transformers as st
import torch
from sentence_transformers.sentence_transformer import losses

from language_models import trained, training
from stock import assert_on, compared

QUESTIONS = ["Where do bees live?", "What is ice?", "Who wrote it?", "How far away is the sun?"]
ANSWERS = ["In a hive.", "Water that has frozen.", "A poet did.", "About eight light minutes."]


def encoder(device):
    model = st.SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2",
        device=None if device == "npu" else "cpu",
        config_kwargs={"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    )
    assert_on(device, model)
    return model


@compared()
def test_encoding_and_search(device, folder):
    model = encoder(device)
    questions, answers = (model.encode(own, convert_to_tensor=True) for own in (QUESTIONS, ANSWERS))
    hits = st.util.semantic_search(questions, answers, top_k=1)
    found = [own[0]["corpus_id"] for own in hits]
    assert found == [0, 1, 2, 3]
    return model.similarity(questions, answers), torch.from_numpy(model.encode(QUESTIONS))


@compared(1e-3)
def test_training(device, folder):
    model = encoder(device)
    changes = {"max_steps": 2, "optim": "sgd", "output_dir": str(folder)}
    trainer = st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(**training(device, folder, **changes)),
        datasets.Dataset.from_dict({"anchor": QUESTIONS, "positive": ANSWERS[::-1]}),
        loss=losses.MultipleNegativesRankingLoss(model),
    )
    return trained(trainer, device)[0], model.encode(QUESTIONS, convert_to_tensor=True)
