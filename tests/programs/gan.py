import numpy as np
import torch
import torch.backends.cudnn as cudnn
import torch.nn as nn
import torch.optim as optim


def init_layer_weights(m):
    classname = m.__class__.__name__
    if classname.find("Conv") != -1:
        nn.init.normal_(m.weight.data, 0.0, 0.02)
    elif classname.find("BatchNorm") != -1:
        m.weight.data.normal_(1.0, 0.02)
        m.bias.data.fill_(0)


def main(init_weights, wrap_step):
    cudnn.benchmark = True
    rng = np.random.default_rng(0)
    netG = nn.Sequential(
        nn.ConvTranspose2d(3, 4, 2, 1, 0, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(True),
        nn.ConvTranspose2d(4, 1, 4, 2, 1, bias=False),
        nn.Tanh(),
    )
    netD = nn.Sequential(
        nn.Conv2d(1, 4, 4, 2, 1, bias=False),
        nn.BatchNorm2d(4),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(4, 1, 2, 1, 0, bias=False),
        nn.Sigmoid(),
    )
    models = init_weights(
        nn.ModuleList([netG.apply(init_layer_weights), netD.apply(init_layer_weights)])
    )
    criterion = nn.BCELoss()
    optimizerD = optim.Adam(netD.parameters(), lr=2e-3, betas=(0.5, 0.999))
    optimizerG = optim.Adam(netG.parameters(), lr=2e-3, betas=(0.5, 0.999))

    @wrap_step
    def train_step(real, noise):
        netD.zero_grad()
        label = torch.full((real.size(0),), 1.0, dtype=real.dtype, device=real.device)
        errD_real = criterion(netD(real).view(-1), label)
        errD_real.backward()
        fake = netG(noise)
        label.fill_(0.0)
        errD_fake = criterion(netD(fake.detach()).view(-1), label)
        errD_fake.backward()
        optimizerD.step()

        netG.zero_grad()
        label.fill_(1.0)
        output = netD(fake).view(-1, 1).squeeze(1)
        errG = criterion(output, label)
        errG.backward()
        optimizerG.step()
        return errD_real + errD_fake, errG, output.mean()

    log = []
    for _ in range(6):
        real = torch.FloatTensor(rng.uniform(-1, 1, (4, 1, 4, 4)))
        noise = torch.Tensor(rng.normal(size=(4, 3, 1, 1)))
        log += [value.item() for value in train_step(real, noise)]
    return log, models.state_dict()
