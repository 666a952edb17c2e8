import numpy as np
import torch
import torch.nn as nn
import torch.optim as optim
from torch.utils.data import DataLoader, TensorDataset


def main(init_weights, wrap_step):
    rng = np.random.default_rng(0)
    features = torch.from_numpy(rng.normal(size=(32, 2, 5))).float()
    labels = torch.LongTensor(rng.integers(3, size=32))
    device = features.device
    loader = DataLoader(TensorDataset(features, labels), batch_size=8, shuffle=False)

    model = nn.Sequential(nn.Flatten(), nn.Linear(10, 16), nn.ReLU(inplace=True), nn.Linear(16, 3))
    model = init_weights(model).to(device)
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    optimizer = optim.Adam(model.parameters(), lr=1e-2, weight_decay=1e-4)
    scheduler = optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)

    @wrap_step
    def train_step(inputs, targets):
        inputs, targets = inputs.to(device), targets.to(device)
        optimizer.zero_grad()
        outputs = model(inputs)
        loss = criterion(outputs, targets)
        loss.backward()
        optimizer.step()
        return loss, outputs

    log = []
    for _ in range(2):
        model.train()
        for inputs, targets in loader:
            loss, outputs = train_step(inputs, targets)
            _, predicted = torch.max(outputs.data, 1)
            log += [loss.item(), (predicted == targets).sum().item() / targets.size(0)]
        scheduler.step()
        log += scheduler.get_last_lr()
    return log, model.state_dict()
