/* Silero through sherpa-onnx: speech MODEL SOUND ANSWERS
 * SOUND is float32 at 16 kHz. ANSWERS gets where each stretch of speech starts, and its length.
 * It prints the milliseconds that they took. */
#include <sherpa-onnx/c-api/c-api.h>
#include <stdio.h>
#include <time.h>

int main(int count, char** words) {
  if (count != 4) return 2;
  SherpaOnnxVadModelConfig config = {.sample_rate = 16000, .num_threads = 1};
  config.silero_vad = (SherpaOnnxSileroVadModelConfig){words[1], 0.5, 0.1, 0.1, 512, 20};
  const SherpaOnnxVoiceActivityDetector* detector = SherpaOnnxCreateVoiceActivityDetector(&config, 60);
  FILE *sound = fopen(words[2], "rb"), *answers = fopen(words[3], "wb");
  if (!detector || !sound || !answers) return 1;
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (float window[512]; fread(window, sizeof window, 1, sound);) {
    SherpaOnnxVoiceActivityDetectorAcceptWaveform(detector, window, 512);
    for (; !SherpaOnnxVoiceActivityDetectorEmpty(detector); SherpaOnnxVoiceActivityDetectorPop(detector)) {
      const SherpaOnnxSpeechSegment* speech = SherpaOnnxVoiceActivityDetectorFront(detector);
      fwrite((float[]){speech->start, speech->n}, sizeof(float), 2, answers);
      SherpaOnnxDestroySpeechSegment(speech);
    }
  }
  clock_gettime(CLOCK_MONOTONIC, &end);
  printf("%f\n", (end.tv_sec - start.tv_sec) * 1e3 + (end.tv_nsec - start.tv_nsec) / 1e6);
  SherpaOnnxDestroyVoiceActivityDetector(detector);
  return fclose(answers);
}
