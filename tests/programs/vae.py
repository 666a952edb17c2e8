import numpy as np
import torch
import torch.utils.data
from torch import nn, optim
from torch.nn import functional as F


class RandomImageDataset(torch.utils.data.Dataset):
    def __init__(self, rng):
        self.images = rng.random((24, 1, 4, 4), dtype=np.float32)
        self.noise = rng.standard_normal((24, 3), dtype=np.float32)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return {"image": torch.from_numpy(self.images[index]), "eps": self.noise[index]}


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 12), nn.SiLU(), nn.Linear(12, 6))
        self.fc3, self.fc4 = nn.Linear(3, 12), nn.Linear(12, 16)

    def forward(self, x, eps):
        mu, logvar = self.encoder(x.view(-1, 16)).chunk(2, dim=-1)
        z = eps.mul(logvar.mul(0.5).exp_()).add_(mu)
        return torch.sigmoid(self.fc4(F.relu(self.fc3(z)))), mu, logvar


def main(init_weights, wrap_step):
    loader = torch.utils.data.DataLoader(RandomImageDataset(np.random.default_rng(0)), batch_size=4)
    model = init_weights(VAE())
    optimizer = optim.RMSprop(model.parameters(), lr=1e-3)

    @wrap_step
    def train_step(batch):
        optimizer.zero_grad()
        recon, mu, logvar = model(batch["image"], batch["eps"])
        bce = F.binary_cross_entropy(recon, batch["image"].view(-1, 16), reduction="sum")
        kld = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())
        (bce + kld).backward()
        optimizer.step()
        return {"bce": bce, "kld": kld}

    log = [
        part.item() / len(loader.dataset) for batch in loader for part in train_step(batch).values()
    ]
    return log, model.state_dict()
