_target_: ebmlab.data.Cifar10
urls: [https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz]
