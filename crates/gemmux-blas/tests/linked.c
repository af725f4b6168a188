/* What Netlib's testers leave out, in a program that is linked to the library. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gemmux_blas.h"

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            printf("line %d: %s\n", __LINE__, #condition); \
            exit(1); \
        } \
    } while (0)
#define HOLDS(array, ...) CHECK(!memcmp(array, (double[]){__VA_ARGS__}, sizeof array))

#ifdef __linux__
#define CALLS_HANDLERS 1
#else
#define CALLS_HANDLERS 0
#endif

static int reported;
static char reporter[32];

void cblas_xerbla(int position, const char *routine, const char *format, ...) {
    (void)format;
    reported = position;
    snprintf(reporter, sizeof reporter, "%s", routine);
}

static void an_output_may_be_an_input(void) {
    double a[] = {1, 2, 3, 4}, x[] = {1, 1};
    cblas_dgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, 2, 2, 2, 1, a, 2, a, 2, 0, a, 2);
    HOLDS(a, 7, 10, 15, 22);
    cblas_dgemv(CblasRowMajor, CblasNoTrans, 2, 2, 1, a, 2, x, 1, 1, x, -1);
    HOLDS(x, 38, 18);

    /* Several blocks deep and wide, so that a kernel would meet its own results. */
    enum { SIDE = 600 };
    static float ones[SIDE * SIDE];
    for (int i = 0; i < SIDE * SIDE; i++) ones[i] = 1;
    cblas_sgemm(CblasColMajor, CblasTrans, CblasNoTrans, SIDE, SIDE, SIDE, 1, ones, SIDE, ones,
                SIDE, 1, ones, SIDE);
    for (int i = 0; i < SIDE * SIDE; i++) CHECK(ones[i] == SIDE + 1);
}

static void unread_operands_may_be_anything(void) {
    double c[] = {3, 3}, y[] = {NAN, NAN}, one = 1;
    cblas_dgemm(CblasColMajor, CblasNoTrans, CblasNoTrans, 2, 1, 5, 0, NULL, 2, NULL, 5, 2, c, 2);
    HOLDS(c, 6, 6);
    cblas_dgemm(CblasColMajor, CblasNoTrans, CblasNoTrans, 0, 4, 4, 1, NULL, 1, NULL, 4, 0, NULL, 1);
    cblas_dgemv(CblasColMajor, CblasNoTrans, 2, 0, 1, NULL, 2, NULL, 1, 0, c, 1);
    HOLDS(c, 6, 6);
    cblas_dgemv(CblasColMajor, CblasNoTrans, 2, 1, 1, c, 2, &one, 1, 0, y, 1);
    HOLDS(y, 6, 6);
}

static void conjugating_changes_nothing_real(void) {
    const double a[] = {1, 2, 3, 4}, x[] = {1, 0};
    double c[4], y[2];
    cblas_dgemm(CblasRowMajor, CblasConjNoTrans, CblasConjTrans, 2, 2, 2, 1, a, 2, a, 2, 0, c, 2);
    HOLDS(c, 5, 11, 11, 25);
    cblas_dgemv(CblasRowMajor, CblasConjNoTrans, 2, 2, 1, a, 2, x, 1, 0, y, 1);
    HOLDS(y, 1, 3);
}

static void complex_operands_may_be_only_conjugated(void) {
    const double a[] = {1, 2, 3, 4}, x[] = {0, 1, 1, 0}, i[] = {0, 1}, zero[] = {0, 0};
    double c[2], y[2], dots[4];
    cblas_zgemm(CblasRowMajor, CblasConjNoTrans, CblasNoTrans, 1, 1, 2, i, a, 2, x, 1, zero, c, 1);
    HOLDS(c, 3, 5);
    cblas_zgemv(CblasRowMajor, CblasConjNoTrans, 1, 2, i, a, 2, x, 1, zero, y, 1);
    HOLDS(y, 3, 5);
    cblas_zgemm_batch_strided(CblasColMajor, CblasConjTrans, CblasNoTrans, 1, 1, 1, i, a, 1, 1, x, 1,
                              1, zero, dots, 1, 1, 2);
    HOLDS(dots, -1, 2, 4, 3);
}

static void a_hermitian_diagonal_is_read_and_written_as_real(void) {
    const double a[] = {0.1, 0.7, 1, 0};
    double c[] = {1, NAN, -1, -1, 2, 3, 4, INFINITY};
    cblas_zherk(CblasColMajor, CblasUpper, CblasNoTrans, 2, 1, 1, a, 2, 2, c, 2);
    CHECK(fabs(c[0] - 2.5) < 1e-15 && c[1] == 0 && c[2] == -1 && c[3] == -1);
    CHECK(c[4] == 4.1 && c[5] == 6.7 && c[6] == 9 && c[7] == 0);
}

static void gemmt_is_gemmtr(void) {
    const double a[] = {1, 2}, b[] = {3, 4}, one = 1;
    double c[] = {0, -1, 0, 0};
    const int n = 2, k = 1;
    cblas_dgemmt(CblasRowMajor, CblasLower, CblasNoTrans, CblasNoTrans, 2, 1, 1, a, 1, b, 2, 0, c, 2);
    HOLDS(c, 3, -1, 6, 8);
    dgemmt_("L", "N", "T", &n, &k, &one, a, &n, b, &n, &one, c, &n);
    HOLDS(c, 6, 5, 6, 16);
}

/* The sum needs more bits than bfloat16 has. */
static void sbgemm_keeps_its_sums_in_floats(void) {
    const uint16_t a[] = {0x4380, 0x3f80}, ones[] = {0x3f80, 0x3f80};
    const int one = 1, two = 2;
    const float alpha = 2, beta = -1;
    float c = 0.25;
    cblas_sbgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, 1, 1, 2, 1, a, 2, ones, 1, 1, &c, 1);
    CHECK(c == 257.25);
    sbgemm_("T", "N", &one, &one, &two, &alpha, a, &two, ones, &two, &beta, &c, &one);
    CHECK(c == 256.75);
}

static void batches(void) {
    const double a[] = {1, 2, 3, 4}, b[] = {0, 1, 2, 3, NAN, 4, 5, 6, 7};
    double spaced[] = {0, 0, 0, 0, -1, 0, 0, 0, 0}, stacked[8] = {0};
    cblas_dgemm_batch_strided(CblasRowMajor, CblasNoTrans, CblasNoTrans, 2, 2, 2, 1, a, 2, 0, b, 2,
                              5, 0, spaced, 2, 5, 2);
    HOLDS(spaced, 4, 7, 8, 15, -1, 16, 19, 36, 43);
    cblas_dgemm_batch_strided(CblasColMajor, CblasTrans, CblasTrans, 2, 2, 2, 1, a, 2, 0, b, 2, 5,
                              0, stacked, 4, 2, 2);
    HOLDS(stacked, 4, 8, 16, 36, 7, 15, 19, 43);

    float x[] = {1, 2, 3, 4, 5, 6}, dots[] = {1, 1};
    cblas_sgemm_batch_strided(CblasRowMajor, CblasNoTrans, CblasTrans, 1, 1, 3, 2, x, 3, 3, x, 3, 3,
                              -1, dots, 1, 1, 2);
    CHECK(dots[0] == 27 && dots[1] == 153);
}

static void each_illegal_argument_has_its_position(void) {
    for (CBLAS_LAYOUT layout = CblasRowMajor; layout <= CblasColMajor; layout++) {
        const int positions[] = {1, 2, 3, 4, 5, 6, 9, 10, 12, 13, 16, 17, 18};
        for (int bad = 0; bad < 13; bad++) {
            int v[] = {layout, CblasNoTrans, CblasTrans, 2, 2, 2, 2, 4, 2, 4, 2, 4, 2};
            v[bad] = positions[bad] == 17 ? 3 : -1;
            cblas_dgemm_batch_strided(v[0], v[1], v[2], v[3], v[4], v[5], 1, NULL, v[6], v[7], NULL,
                                      v[8], v[9], 0, NULL, v[10], v[11], v[12]);
            CHECK(reported == positions[bad] && !strcmp(reporter, "cblas_dgemm_batch_strided"));
        }
        cblas_sgemm(layout, CblasNoTrans, CblasNoTrans, 2, 2, 2, 1, NULL, 1, NULL, 2, 0, NULL, 2);
        CHECK(reported == 9);
        cblas_sgemv(layout, CblasNoTrans, -1, 2, 1, NULL, 2, NULL, 1, 0, NULL, 1);
        CHECK(reported == 3 && !strcmp(reporter, "cblas_sgemv"));
    }
    /* This program has no xerbla_, so the error is printed. */
    const int two = 2, one = 1;
    const double scalar = 1;
    dgemm_("n", "t", &two, &two, &two, &scalar, NULL, &two, NULL, &one, &scalar, NULL, &two);
}

int main(void) {
    an_output_may_be_an_input();
    unread_operands_may_be_anything();
    conjugating_changes_nothing_real();
    complex_operands_may_be_only_conjugated();
    a_hermitian_diagonal_is_read_and_written_as_real();
    gemmt_is_gemmtr();
    sbgemm_keeps_its_sums_in_floats();
    batches();
    if (CALLS_HANDLERS) each_illegal_argument_has_its_position();
    puts("ok");
}
