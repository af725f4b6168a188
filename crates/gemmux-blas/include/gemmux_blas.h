/* The matrix products of CBLAS and Fortran BLAS, with 32-bit integers.
 * Use this header or another library's cblas.h, not both. */
#ifndef GEMMUX_BLAS_H
#define GEMMUX_BLAS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum CBLAS_LAYOUT { CblasRowMajor = 101, CblasColMajor = 102 } CBLAS_LAYOUT;
typedef enum CBLAS_TRANSPOSE {
    CblasNoTrans = 111,
    CblasTrans = 112,
    CblasConjTrans = 113,
    CblasConjNoTrans = 114
} CBLAS_TRANSPOSE;
#define CBLAS_ORDER CBLAS_LAYOUT
typedef enum CBLAS_UPLO { CblasUpper = 121, CblasLower = 122 } CBLAS_UPLO;

/* Each macro declares one product in both interfaces, such as cblas_sgemm and sgemm_. A and B hold
 * IN, C holds OUT, and CBLAS takes alpha and beta as SCALAR. Fortran's routines are column-major, with
 * 'N', 'T' or 'C' for each transpose, and 'U' or 'L' for the triangle. */

/* C = alpha * op(A) * op(B) + beta * C, where op(A) is m by k and op(B) is k by n. */
#define GEMMUX_GEMM(name, IN, OUT, SCALAR) \
    void cblas_##name(CBLAS_LAYOUT layout, CBLAS_TRANSPOSE transa, CBLAS_TRANSPOSE transb, \
                      int m, int n, int k, SCALAR alpha, const IN *a, int lda, \
                      const IN *b, int ldb, SCALAR beta, OUT *c, int ldc); \
    void name##_(const char *transa, const char *transb, const int *m, const int *n, const int *k, \
                 const OUT *alpha, const IN *a, const int *lda, const IN *b, const int *ldb, \
                 const OUT *beta, OUT *c, const int *ldc);

/* The same for each i below batch_size, on a + i * stridea, b + i * strideb and c + i * stridec.
 * A stride of 0 repeats an input. Only CBLAS has it. */
#define GEMMUX_BATCH(name, T, SCALAR) \
    void cblas_##name(CBLAS_LAYOUT layout, CBLAS_TRANSPOSE transa, CBLAS_TRANSPOSE transb, \
                      int m, int n, int k, SCALAR alpha, const T *a, int lda, int stridea, \
                      const T *b, int ldb, int strideb, SCALAR beta, \
                      T *c, int ldc, int stridec, int batch_size);

/* y = alpha * op(A) * x + beta * y, where A is m by n. */
#define GEMMUX_GEMV(name, T, SCALAR) \
    void cblas_##name(CBLAS_LAYOUT layout, CBLAS_TRANSPOSE trans, int m, int n, SCALAR alpha, \
                      const T *a, int lda, const T *x, int incx, SCALAR beta, T *y, int incy); \
    void name##_(const char *trans, const int *m, const int *n, const T *alpha, \
                 const T *a, const int *lda, const T *x, const int *incx, \
                 const T *beta, T *y, const int *incy);

/* One triangle of C = alpha * op(A) * op(B) + beta * C, where C is n by n. */
#define GEMMUX_GEMMT(name, T, SCALAR) \
    void cblas_##name(CBLAS_LAYOUT layout, CBLAS_UPLO uplo, CBLAS_TRANSPOSE transa, \
                      CBLAS_TRANSPOSE transb, int n, int k, SCALAR alpha, const T *a, int lda, \
                      const T *b, int ldb, SCALAR beta, T *c, int ldc); \
    void name##_(const char *uplo, const char *transa, const char *transb, const int *n, \
                 const int *k, const T *alpha, const T *a, const int *lda, \
                 const T *b, const int *ldb, const T *beta, T *c, const int *ldc);

/* The same where op(B) is op(A)'s transpose, for syrk, or its adjoint, for herk. Fortran's alpha
 * and beta point to a POINTEE. */
#define GEMMUX_RANK_K(name, T, SCALAR, POINTEE) \
    void cblas_##name(CBLAS_LAYOUT layout, CBLAS_UPLO uplo, CBLAS_TRANSPOSE trans, int n, int k, \
                      SCALAR alpha, const T *a, int lda, SCALAR beta, T *c, int ldc); \
    void name##_(const char *uplo, const char *trans, const int *n, const int *k, \
                 const POINTEE *alpha, const T *a, const int *lda, \
                 const POINTEE *beta, T *c, const int *ldc);

#define GEMMUX_ALL(letter, T, SCALAR) \
    GEMMUX_GEMM(letter##gemm, T, T, SCALAR) \
    GEMMUX_BATCH(letter##gemm_batch_strided, T, SCALAR) \
    GEMMUX_GEMV(letter##gemv, T, SCALAR) \
    GEMMUX_GEMMT(letter##gemmt, T, SCALAR) \
    GEMMUX_GEMMT(letter##gemmtr, T, SCALAR) \
    GEMMUX_RANK_K(letter##syrk, T, SCALAR, T)

GEMMUX_ALL(s, float, float)
GEMMUX_ALL(d, double, double)
/* A complex number is two floats for c, and two doubles for z. The real part comes first. */
GEMMUX_ALL(c, void, const void *)
GEMMUX_ALL(z, void, const void *)
GEMMUX_RANK_K(cherk, void, float, float)
GEMMUX_RANK_K(zherk, void, double, double)
/* A and B hold bfloat16, which is the upper half of a float. */
GEMMUX_GEMM(sbgemm, uint16_t, float, float)

/* The most threads that each product may use, from 1 to 4096, in the whole process. Setting it
 * overrules the environment. It returns 0, or -1 with nothing changed for any other count. */
int gemmux_set_num_threads(int count);
int gemmux_get_num_threads(void);

#ifdef __cplusplus
}
#endif

#endif
