import math

import numpy as np
import torch
import torch.nn as nn


class LanguageModel(nn.Module):
    def __init__(self, ntoken, nhid, nlayers):
        super().__init__()
        self.drop = nn.Dropout(0.0)
        self.encoder = nn.Embedding(ntoken, nhid)
        self.rnn = nn.LSTM(nhid, nhid, nlayers)
        self.decoder = nn.Linear(nhid, ntoken)
        self.decoder.weight = self.encoder.weight
        self.encoder.weight.data.uniform_(-0.1, 0.1)
        nn.init.zeros_(self.decoder.bias)
        self.ntoken, self.nhid, self.nlayers = ntoken, nhid, nlayers

    def forward(self, tokens, hidden):
        self.rnn.flatten_parameters()
        output, hidden = self.rnn(self.drop(self.encoder(tokens)), hidden)
        return self.decoder(self.drop(output)).view(-1, self.ntoken), hidden

    def init_hidden(self, bsz):
        weight = next(self.parameters())
        return tuple(weight.new_zeros(self.nlayers, bsz, self.nhid) for _ in range(2))


def repackage_hidden(h):
    if isinstance(h, torch.Tensor):
        return h.detach()
    return tuple(repackage_hidden(v) for v in h)


def batchify(data, bsz):
    nbatch = data.size(0) // bsz
    return data.narrow(0, 0, nbatch * bsz).view(bsz, -1).t().contiguous()


def main(init_weights, wrap_step):
    corpus = torch.tensor(np.random.default_rng(0).integers(11, size=58)).type(torch.int64)
    source = batchify(corpus, 3)
    model = init_weights(LanguageModel(11, 8, 2))
    criterion = nn.CrossEntropyLoss()
    lr, bptt = 2.0, 3

    @wrap_step
    def train_step(data, targets, hidden):
        model.zero_grad()
        output, hidden = model(data, repackage_hidden(hidden))
        loss = criterion(output, targets)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for p in model.parameters():
            p.data.add_(p.grad, alpha=-lr)
        return loss, norm, hidden

    log, hidden = [], model.init_hidden(3)
    for i in range(0, source.size(0) - 1, bptt):
        loss, norm, hidden = train_step(
            source[i : i + bptt], source[i + 1 : i + 1 + bptt].view(-1), hidden
        )
        log += [math.exp(loss.item()), float(norm)]
    return log, model.state_dict()
