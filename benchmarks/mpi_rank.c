// Times MPI_Allreduce on one rank, for compare.py. The arguments are COUNT and ROUNDS, as in an
// adapter's `bench` request.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static void allreduce(float *data, int count) {
    MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int rank, count = atoi(argv[1]), rounds = atoi(argv[2]);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    float *data = calloc(count + 1, sizeof(float));
    if (!data)
        MPI_Abort(MPI_COMM_WORLD, 1);

    // Warm up twice, because the other contenders stay connected and warm between their turns.
    allreduce(data, count);
    allreduce(data, count);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int round = 0; round < rounds; round++)
        allreduce(data, count);
    double seconds = MPI_Wtime() - start;

    for (int i = 0; i < count; i++)
        data[i] = i % 251 + rank;
    allreduce(data, count);
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += data[i];
    printf("sample %.0f %.0f\n", seconds * 1e9, sum);
    free(data);
    return MPI_Finalize();
}
