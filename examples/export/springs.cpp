// kcompile springs.py --export springs --name springs --arg 'f64[N,3]' 'i64[2,E]'
// c++ springs.cpp -Isprings springs/springs.o && ./a.out
#include <cstdio>
#include <vector>

#include "springs.h"

int main() {
    std::vector<double> positions{0, 0, 0, 2, 0, 0, 2, 1, 0}, forces(positions.size());
    std::vector<int64_t> pairs{0, 1, 1, 2};  // the first ends, and then the second ends
    char message[KCOMPILE_MESSAGE_SIZE];
    for (int step = 0; step <= 100; step++) {
        double energy;
        if (springs_run(3, 2, positions.data(), pairs.data(), &energy, forces.data(), message) != KCOMPILE_OK) {
            std::fprintf(stderr, "%s\n", message);
            return 1;
        }
        if (step % 100 == 0) std::printf("step %d: energy %f\n", step, energy);
        for (size_t k = 0; k < positions.size(); k++) positions[k] += 0.1 * forces[k];
    }
}
