/* Molecular dynamics of one cluster with an exported MACE, by velocity Verlet. It needs neither Python nor torch.
 *
 *   md STEPS DT < start.txt
 *
 * The input is the number of atoms, and then for each its element (from 0), its position and its velocity. Every mass
 * is 1. The output has a line for each step, and at the end a line for each atom with its position and its force.
 */
#include <stdio.h>
#include <stdlib.h>

#include "mace.h"

enum { ELEMENTS = 4 };
static const double CUTOFF = 5.0;

typedef struct {
    int64_t atoms, edges;
    double (*positions)[3], (*velocities)[3], (*forces)[3], (*elements)[ELEMENTS], energy;
    int64_t *graphs;     /* which cluster each atom is in: all in the first */
    int64_t *edge_index; /* the senders, and then the receivers */
    double *shifts;      /* zeros, since nothing is periodic */
} System;

static void *zeros(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) {
        perror("md");
        exit(1);
    }
    return memory;
}

static int are_neighbours(const System *s, int64_t i, int64_t j) {
    double squared = 0;
    for (int k = 0; k < 3; k++) {
        double gap = s->positions[i][k] - s->positions[j][k];
        squared += gap * gap;
    }
    return i != j && squared < CUTOFF * CUTOFF;
}

static void find_neighbours(System *s) {
    s->edges = 0;
    for (int64_t i = 0; i < s->atoms; i++)
        for (int64_t j = 0; j < s->atoms; j++) s->edges += are_neighbours(s, i, j);
    int64_t edge = 0;
    for (int64_t i = 0; i < s->atoms; i++)
        for (int64_t j = 0; j < s->atoms; j++)
            if (are_neighbours(s, i, j)) {
                s->edge_index[edge] = j;
                s->edge_index[s->edges + edge++] = i;
            }
}

static void find_forces(System *s) {
    const int64_t head[] = {0}, bounds[] = {0, s->atoms};
    const double cell[3][3] = {{0}};
    char message[KCOMPILE_MESSAGE_SIZE];
    find_neighbours(s);
    int status = mace_run(s->atoms, s->edges, s->positions[0], s->elements[0], s->edge_index, s->shifts, s->graphs,
                          bounds, head, cell[0], &s->energy, NULL, NULL, s->forces[0], NULL, NULL, message);
    if (status != KCOMPILE_OK) {
        fprintf(stderr, "md: %s\n", message);
        exit(1);
    }
}

static void add(System *s, double (*to)[3], double factor, double (*what)[3]) {
    for (int64_t i = 0; i < s->atoms; i++)
        for (int k = 0; k < 3; k++) to[i][k] += factor * what[i][k];
}

static double kinetic_energy(const System *s) {
    double total = 0;
    for (int64_t i = 0; i < s->atoms; i++)
        for (int k = 0; k < 3; k++) total += s->velocities[i][k] * s->velocities[i][k] / 2;
    return total;
}

static int read_system(System *s) {
    int atoms, element;
    if (scanf("%d", &atoms) != 1 || atoms < 1) return 0;
    size_t pairs = (size_t)atoms * atoms;
    s->atoms = atoms;
    s->positions = zeros(atoms, sizeof *s->positions);
    s->velocities = zeros(atoms, sizeof *s->velocities);
    s->forces = zeros(atoms, sizeof *s->forces);
    s->elements = zeros(atoms, sizeof *s->elements);
    s->graphs = zeros(atoms, sizeof *s->graphs);
    s->edge_index = zeros(2 * pairs, sizeof *s->edge_index);
    s->shifts = zeros(3 * pairs, sizeof *s->shifts);
    for (int i = 0; i < atoms; i++) {
        double *x = s->positions[i], *v = s->velocities[i];
        if (scanf("%d %lf %lf %lf %lf %lf %lf", &element, x, x + 1, x + 2, v, v + 1, v + 2) != 7) return 0;
        if (element < 0 || element >= ELEMENTS) return 0;
        s->elements[i][element] = 1;
    }
    return 1;
}

int main(int argc, char **argv) {
    System s = {0};
    if (argc != 3 || !read_system(&s)) {
        fprintf(stderr, "usage: md STEPS DT < start.txt, as the top of md.c describes\n");
        exit(2);
    }
    int steps = atoi(argv[1]);
    double dt = atof(argv[2]);
    find_forces(&s);
    for (int step = 0; step <= steps; step++) {
        printf("step %d %lld %.17g %.17g\n", step, (long long)s.edges, s.energy, kinetic_energy(&s));
        if (step == steps) break;
        add(&s, s.velocities, dt / 2, s.forces);
        add(&s, s.positions, dt, s.velocities);
        find_forces(&s);
        add(&s, s.velocities, dt / 2, s.forces);
    }
    for (int64_t i = 0; i < s.atoms; i++) {
        double *x = s.positions[i], *f = s.forces[i];
        printf("atom %.17g %.17g %.17g %.17g %.17g %.17g\n", x[0], x[1], x[2], f[0], f[1], f[2]);
    }
    void *all[] = {s.positions, s.velocities, s.forces, s.elements, s.graphs, s.edge_index, s.shifts};
    for (size_t k = 0; k < sizeof all / sizeof *all; k++) free(all[k]);
    mace_release();
    return 0;
}
