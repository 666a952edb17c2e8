"""Exits with a DDP wrapper and a compiled step that are garbage-collected with their classes."""

import anygrad
import anygrad.nn.functional as F
from anygrad import distributed as dist, nn
from anygrad.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group()
data = TensorDataset(anygrad.randn(256, 8), anygrad.randint(3, (256,)))
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 3))
optimizer = anygrad.optim.SGD(model.parameters(), lr=0.1)


@anygrad.compile(fullgraph=True)
def train_step(inputs, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    return loss.detach()


for inputs, labels in DataLoader(data, 16, sampler=DistributedSampler(data)):
    loss = train_step(inputs, labels)
