import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, in_planes, planes, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(in_planes, planes, 3, stride=stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(planes)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = nn.Sequential()
        if stride != 1 or in_planes != planes:
            self.shortcut = nn.Sequential(
                nn.Conv2d(in_planes, planes, 1, stride, bias=False), nn.BatchNorm2d(planes)
            )

    def forward(self, x):
        out = self.bn1(self.conv1(x))
        out += self.shortcut(x)
        return self.relu(out)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 4, kernel_size=3, padding=1)
        self.blocks = nn.Sequential(*[Block(4, 4), Block(4, 6, stride=2)])
        self.pool = nn.AdaptiveAvgPool2d((1, 1))
        self.fc = nn.Linear(6, 3)
        for m in self.modules():
            if isinstance(m, nn.Conv2d):
                nn.init.kaiming_normal_(m.weight, mode="fan_out", nonlinearity="relu")
            elif isinstance(m, (nn.BatchNorm2d, nn.GroupNorm)):
                nn.init.constant_(m.weight, 1)
                m.bias.data.zero_()

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.stem(x)), 2)
        x = self.pool(self.blocks(x))
        return F.log_softmax(self.fc(x.view(x.size(0), -1)), dim=1)


def main(init_weights, wrap_step):
    rng = np.random.default_rng(0)
    images = torch.tensor(rng.normal(size=(24, 1, 8, 8)), dtype=torch.float32)
    labels = torch.tensor(rng.integers(3, size=24))
    model = init_weights(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=10)

    @wrap_step
    def train_step(data, target):
        optimizer.zero_grad(set_to_none=True)
        loss = F.nll_loss(model(data), target)
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.detach()

    log = [train_step(x, y).item() for x, y in zip(images.split(4), labels.split(4), strict=True)]
    model.eval()
    with torch.inference_mode():
        output = model(images)
        log.append(F.nll_loss(output, labels, reduction="sum").item())
        pred = output.argmax(dim=1, keepdim=True)
        log.append(pred.eq(labels.view_as(pred)).sum().item())
    return log, model.state_dict()
