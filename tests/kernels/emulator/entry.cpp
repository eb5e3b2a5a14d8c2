// Makes the kernel NAME of the file SOURCE callable from Python.
#include SOURCE

extern "C" const char __ehdr_start[], _end[];

namespace {
struct Word { long integer; double real; };
Word words[64];

template <class T> T take(Word word) { return (T)word.integer; }
template <> float take(Word word) { return word.real; }

template <class... Ts, unsigned long... I> void call(void (*kernel)(Ts...), std::index_sequence<I...>) {
  kernel(take<Ts>(words[I])...);
}

template <class... Ts> constexpr int arity(void (*)(Ts...)) { return sizeof...(Ts); }
}  // namespace

// The last span is filled in here, with this library's own constants.
extern "C" const char* emulate(Index grid, const Word* given, int count, Span* spans, int span_count) {
  if (count != arity(NAME)) return "the wrong number of arguments";
  for (int i = 0; i < count; i++) words[i] = given[i];
  spans[span_count - 1] = {__ehdr_start, _end};
  auto body = [] { call(NAME, std::make_index_sequence<arity(NAME)>()); };
  return run_grid(body, grid, kernel_threads, shared_size, spans, span_count);
}
