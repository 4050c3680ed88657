/* Answers one request from a native export, through TensorFlow's C API alone.
 *
 *     answer_in_c LIBRARY EXPORT IDS_OP SPLITS_OP OUTPUT_OP
 *
 * The last three are the names in the export's signature, without their ":0". */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/c_api.h"

static void check(const TF_Status* status) {
  if (TF_GetCode(status) == TF_OK) return;
  fprintf(stderr, "%s\n", TF_Message(status));
  exit(1);
}

static TF_Tensor* int64_vector(const int64_t* values, int64_t count) {
  TF_Tensor* tensor = TF_AllocateTensor(TF_INT64, &count, 1, count * sizeof *values);
  memcpy(TF_TensorData(tensor), values, count * sizeof *values);
  return tensor;
}

static TF_Output output_of(TF_Graph* graph, const char* name) {
  return (TF_Output){TF_GraphOperationByName(graph, name), 0};
}

int main(int argc, char** argv) {
  if (argc != 6) return 2;
  TF_Status* status = TF_NewStatus();
  TF_LoadLibrary(argv[1], status);
  check(status);

  const char* tag = "serve";
  TF_Graph* graph = TF_NewGraph();
  TF_Session* session = TF_LoadSessionFromSavedModel(TF_NewSessionOptions(), NULL, argv[2], &tag, 1,
                                                     graph, NULL, status);
  check(status);

  /* The bags [3, 7], [] and [9]. */
  const int64_t ids[] = {3, 7, 9}, splits[] = {0, 2, 2, 3};
  TF_Tensor* request[] = {int64_vector(ids, 3), int64_vector(splits, 4)};
  const TF_Output inputs[] = {output_of(graph, argv[3]), output_of(graph, argv[4])};
  const TF_Output output = output_of(graph, argv[5]);
  TF_Tensor* answer;
  TF_SessionRun(session, NULL, inputs, request, 2, &output, &answer, 1, NULL, 0, NULL, status);
  check(status);

  const float* values = TF_TensorData(answer);
  for (int64_t i = 0; i < TF_TensorElementCount(answer); ++i) printf("%.9g\n", values[i]);
  TF_DeleteSession(session, status);
  return 0;
}
