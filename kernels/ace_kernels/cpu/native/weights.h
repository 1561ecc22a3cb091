// Where a matrix's weights lie in memory, and how its rows go in and come out.
//
// A core reads four streams of memory faster than one. So the spans of each panel's first strip
// alternate between streams 0 and 1, and those of its second strip between 2 and 3.
#pragma once

#include "abi.h"
#include "quantized.h"

constexpr int kInputMultiple = 64;  // Rows are padded with zeros to an even number of spans.

inline int padded_inputs(const Matrix& matrix) { return round_up(matrix.inputs, kInputMultiple); }

// Calls body(reader), with an empty reader of the type that suits the matrix.
template <class Body>
void with_reader(const Matrix& matrix, const Body& body) {
  if (matrix.format == Format::kInt8) return body(QuantizedReader<Format::kInt8>{});
  if (matrix.format == Format::kMxfp4) return body(QuantizedReader<Format::kMxfp4>{});
  if (matrix.format == Format::kFp8) return body(QuantizedReader<Format::kFp8>{});
  body(PlainReader{});
}

// How much of each stream one panel takes.
template <class Reader>
size_t panel_bytes(const Matrix& matrix) {
  return padded_inputs(matrix) / Reader::kTerms / 2 * Reader::kBytes;
}

// The spans of one of the matrix's strips.
template <class Reader>
Cursor spans_of(const Matrix& matrix, int strip) {
  const size_t start =
      strip % 2 * 2 * matrix.stream_bytes + strip / 2 * panel_bytes<Reader>(matrix);
  return {matrix.streams + start, static_cast<ptrdiff_t>(matrix.stream_bytes), Reader::kBytes};
}

// The column that holds one of the source matrix's rows.
inline int column_of(const Matrix& matrix, int source_row) {
  if (!matrix.gated) return source_row;
  const int output = source_row % matrix.outputs, is_up = source_row / matrix.outputs;
  return output / kStrip * kPanel + is_up * kStrip + output % kStrip;
}

// Each pack_column returns the column's scale.

inline float pack_column(PlainReader, const Matrix& matrix, int column, const void* weights,
                         const float*) {
  static thread_local Scratch<Element> scratch;
  Element* encoded = scratch.reserve(padded_inputs(matrix));
  const float scale = encode_row(static_cast<const float*>(weights), matrix.inputs, encoded, kGroup,
                                 kLargestFactor);
  Cursor spans = spans_of<PlainReader>(matrix, column / kStrip);
  for (int k = 0; k < matrix.inputs; k += kGroup)
    store_column((Element*)spans.next(), column % kStrip, encoded + k, kGroup);
  return scale;
}

template <Format Codes>
float pack_column(QuantizedReader<Codes>, const Matrix& matrix, int column, const void* weights,
                  const float* group_scales) {
  using Reader = QuantizedReader<Codes>;
  constexpr int kCodeBytes = Reader::kTerms * Reader::kCodeBits / 8;
  const uint8_t* codes = static_cast<const uint8_t*>(weights);
  const int groups = ceil_div(matrix.inputs, Reader::kTerms);

  // The row's L2 norm must fit, as in any fixed-point row, and so must each multiplier.
  float squares = 0, largest = 0;
  for (int group = 0; group < groups; group++) {
    float sum = 0;
    for (int k = 0; k < Reader::kTerms; k++) {
      const float value = Reader::value_of(Reader::code_at(codes + group * kCodeBytes, k));
      sum += value * value;
    }
    const float unit = group_scales[group] * Reader::kUnit;
    squares += sum * unit * unit;
    largest = std::max(largest, 128 * unit);
  }
  const float scale = scale_to_fit(squares, largest / kLargestFactor);

  Cursor spans = spans_of<Reader>(matrix, column / kStrip);
  for (int group = 0; group < groups; group++)
    Reader::store_column((char*)spans.next(), column % kStrip,
                         128 * Reader::kUnit * group_scales[group] / scale,
                         codes + group * kCodeBytes);
  return scale;
}

// Calls visit(k, words) for every word of the columns from `column` that fill a vector.
template <class Reader, class Visit>
ALWAYS_INLINE void for_each_word(const Matrix& matrix, int column, const Visit& visit) {
  Reader reader{spans_of<Reader>(matrix, column / kStrip), {}};
  for (int first = 0, end = padded_inputs(matrix); first < end; first += Reader::kTerms) {
    reader.advance();
#pragma GCC unroll 16
    for (int k = 0; k < Reader::kTerms; k += kWordElements)
      visit(first + k, reader.words(k, column % kStrip));
  }
}

// Reading embeddings from the packed matrix lets tied weights exist once.
inline void unpack_row(const Matrix& matrix, int column, float factor, float* out) {
  static thread_local Scratch<Element> scratch;
  Element* row = scratch.reserve(padded_inputs(matrix));
  with_reader(matrix, [&](auto reader) {
    const auto keep_lane = [&](int k, Sums words) { store(row + k, words[column % kLanes]); };
    for_each_word<decltype(reader)>(matrix, column / kLanes * kLanes, keep_lane);
  });
  const float scale = matrix.scales[column] * factor;
  for (int k = 0; k < matrix.inputs; k++) out[k] = row[k] * scale;
}

// Widens a quantized panel to two plain strips, one after the other.
template <class Reader>
void widen_panel(const Matrix& matrix, int panel, Element* strips) {
  for (int column = 0; column < kPanel; column += kLanes) {
    Element* strip = strips + column / kStrip * kStrip * padded_inputs(matrix);
    for_each_word<Reader>(matrix, panel * kPanel + column, [=](int k, Sums words) {
      store(strip + k * kStrip + column % kStrip * kWordElements, words);
    });
  }
}
