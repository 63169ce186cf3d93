"""Kernels written in terms of scalars: a function with branches, index notation, and explicit loops."""

import torch

import kcompile


@kcompile.elementwise
def relu3(x: float) -> float:
    if x < 0.0:
        return 0.0
    elif x < 1.0:
        return x**3 / 3
    return x - 2 / 3


squashed_sum = kcompile.indexed("A[k,i,a] = tanh(B[i,a] + C[k,i,a])")
convolve = kcompile.indexed("y[i,j] = x[i+a, j+b] * k[a,b]")
transposed_log_sum = kcompile.indexed("s = X[i,j] * log(X[j,i])")


@kcompile.kernel
def histogram(x, low, high, counts):
    bins = len(counts)
    for i in kcompile.prange(len(x)):
        if low <= x[i] < high:
            counts[min(int((x[i] - low) * (bins / (high - low))), bins - 1)] += 1


@kcompile.kernel
def mandelbrot(steps, limit):
    height, width = steps.shape
    for row in kcompile.prange(height):
        for column in range(width):
            c_re, c_im = 3.0 * column / width - 2.0, 2.0 * row / height - 1.0
            re = im = 0.0
            count = 0
            while count < limit and re * re + im * im <= 4.0:
                re, im = re * re - im * im + c_re, 2.0 * re * im + c_im
                count += 1
            steps[row, column] = count


def main():
    torch.manual_seed(0)
    x = torch.linspace(-1, 2, 7, requires_grad=True)
    y = relu3(x)
    y.sum().backward()
    print("relu3      ", y.detach(), "\nits slope  ", x.grad)

    b, c = torch.randn(3, 4), torch.randn(2, 3, 4)
    torch.testing.assert_close(squashed_sum(B=b, C=c), (b + c).tanh())
    image, taps = torch.randn(32, 32), torch.randn(7, 7)
    torch.testing.assert_close(convolve(x=image, k=taps), torch.conv2d(image[None], taps[None, None])[0])
    print("the tanh expression and the 7x7 convolution match torch's")

    counts = torch.zeros(8, dtype=torch.int64)
    histogram(torch.randn(100_000), -2.0, 2.0, counts)
    print("histogram  ", counts)

    steps = torch.empty(20, 72, dtype=torch.int32)
    mandelbrot(steps, 45)
    for row in steps.tolist():
        print("".join(" .:-=+*#%@"[count // 5] for count in row))


if __name__ == "__main__":
    main()
