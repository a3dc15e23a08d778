"""Texts embedded a second: llmbus through Redis, against two libraries in a process of their own.

    pip install onnx onnxruntime && python -m benchmarks.embedding

`singles` is 32 clients that each send one text after another, or a library's loop over the texts.
`bulk` is all the texts at once, or a library's sorted batches, of the size that suits it best.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks import machine
from llmbus import AsyncClient
from tests.support.servers import RedisServer
from tests.support.workers import Bus, ProcessWorker

MODEL, IN_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
CLIENTS = 32
BATCH_SIZES = 4, 8, 16, 32


def make_texts(count):
    """From queries to passages: 3 to 180 words, and 20 at the median."""
    words, dice = (Path(__file__).parent / "passages.txt").read_text().split(), random.Random(0)
    lengths = [min(180, max(3, round(dice.lognormvariate(3, 0.9)))) for _ in range(count)]
    return [" ".join(words[dice.randrange(len(words) - n) :][:n]) for n in lengths]


@cache
def sentence_transformers():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MODEL, device="cpu")
    return lambda texts, size: model.encode(texts, batch_size=size)


def onnx_files(folder):
    """The published int8 file, and one that ONNX Runtime's own tools fuse and then quantize."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    fused, quantized = f"{folder}/fused.onnx", f"{folder}/int8.onnx"
    optimize_model(hf_hub_download(IN_ONNX, "onnx/model.onnx")).save_model_to_file(fused)
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(fused, quantized, per_channel=True, reduce_range=True, extra_options=options)
    return hf_hub_download(IN_ONNX, "onnx/model_quantized.onnx"), quantized


@cache
def onnx_runtime(file):
    import onnxruntime
    from tokenizers import Tokenizer

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(hf_hub_download(IN_ONNX, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.no_padding()

    def encode(texts, size):
        tokens = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([len(ids) for ids in tokens]), np.empty((len(texts), 384))
        for first in range(0, len(texts), size):
            chosen = order[first : first + size]
            ids = np.zeros((len(chosen), len(tokens[chosen[-1]])), np.int64)
            for row, index in enumerate(chosen):
                ids[row, : len(tokens[index])] = tokens[index]
            mask = ids.clip(0, 1)
            given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            vectors[chosen] = (mask[:, None].astype(np.float32) @ session.run(None, given)[0])[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return encode


def in_library(load, texts, size):
    """A `size` of None is the loop."""
    encode = load()
    encode(texts[:8], 8)
    began = time.perf_counter()
    vectors = encode(texts, size) if size else [encode([text], 1)[0] for text in texts]
    return time.perf_counter() - began, np.array(vectors)


async def through_redis(bus, texts, *, singly):
    vectors, left = [None] * len(texts), iter(enumerate(texts))

    async def one_client():
        for index, text in left:
            [vectors[index]] = (await client.embed(text)).embeddings

    async with AsyncClient(bus.url, queue=bus.queue) as client:
        await client.embed(texts[:8])
        began = time.perf_counter()
        if singly:
            await asyncio.gather(*(one_client() for _ in range(CLIENTS)))
        else:
            vectors = (await client.embed(texts)).embeddings
        return time.perf_counter() - began, np.array(vectors)


async def beside_bulk(bus, texts):
    """Milliseconds for one short text, alone and while a request of all these texts runs."""

    async def timed():
        began = time.perf_counter()
        await client.embed("What causes the tides?")
        return 1000 * (time.perf_counter() - began)

    async with AsyncClient(bus.url, queue=bus.queue) as client:
        alone, beside = [await timed() for _ in range(50)], []
        bulk = asyncio.create_task(client.embed(texts))
        while not bulk.done():
            beside.append(await timed())
            await asyncio.sleep(0.05)
    figures = statistics.median(alone), statistics.median(beside), max(beside)
    return dict(zip(["alone", "beside", "worst"], np.round(figures, 1).tolist(), strict=True))


def start_systems(stack, texts):
    """Each is a function of the texts and of whether they go singly."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    spawn = multiprocessing.get_context("spawn")
    pool = stack.enter_context(ProcessPoolExecutor(1, spawn))
    files = pool.submit(onnx_files, folder).result()
    libraries = {
        "sentence-transformers": [sentence_transformers],
        "ONNX Runtime int8": [partial(onnx_runtime, file) for file in files],
    }

    systems, buses = {}, {}
    for name, loaders in libraries.items():
        pool = stack.enter_context(ProcessPoolExecutor(1, spawn))

        def run(texts, load, size, pool=pool):
            return pool.submit(in_library, load, texts, size).result()

        settings = product(loaders, BATCH_SIZES)
        load, size = min(settings, key=lambda each, run=run: run(texts[::8], *each)[0])
        print(f"{name}: batches of {size}", *getattr(load, "args", ()), flush=True)
        systems[name] = lambda texts, singly, run=run, load=load, size=size: run(
            texts, load, None if singly else size
        )

    server = stack.enter_context(RedisServer(folder))
    for name, flags in ("llmbus fp32", []), ("llmbus --bits 8", ["--bits", 8]):
        bus = buses[name] = Bus(server.url)
        command = sys.executable, "-m", "llmbus.cli", "serve"
        worker = ProcessWorker(MODEL, *bus.flags, *flags, command=command)
        stack.callback(worker.kill)
        worker.ready()
        systems[name] = lambda texts, singly, bus=bus: asyncio.run(
            through_redis(bus, texts, singly=singly)
        )
    return systems, buses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3, help="the median counts")
    options = parser.parse_args()
    texts = make_texts(options.texts)
    workloads = {"singles": texts[: len(texts) // 5], "bulk": texts}
    with ExitStack() as stack:
        systems, buses = start_systems(stack, texts)
        rates, vectors = {name: {"singles": [], "bulk": []} for name in systems}, {}
        for _ in range(options.rounds):
            for name, system in systems.items():
                for workload, given in workloads.items():
                    time.sleep(0.3)  # for the last one's threads to stop spinning
                    seconds, vectors[name] = system(given, workload == "singles")
                    rates[name][workload].append(round(len(given) / seconds))
        waits = {name: asyncio.run(beside_bulk(bus, texts[:1000])) for name, bus in buses.items()}

    print(machine.name("cpu"))
    for name, found in rates.items():
        cosines = (vectors[name] * vectors["sentence-transformers"]).sum(1)
        medians = {workload: statistics.median(each) for workload, each in found.items()}
        report = medians | {"least cosine": round(float(cosines.min()), 4), "rounds": found}
        print(name, json.dumps(report | ({"ms": waits[name]} if name in waits else {})))


if __name__ == "__main__":
    main()
