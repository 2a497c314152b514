_target_: ebmlab.energies.MnistEnergy
width: 32
