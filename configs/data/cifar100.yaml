_target_: ebmlab.data.Cifar100
urls: [https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz]
