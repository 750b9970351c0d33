// MlaPrologV3's definition, shape inference and tiling.
#include "common/host/matmul_search.h"
#include "mla_prolog_v3/op_kernel/mla_prolog_v3_tiling.h"

namespace k3 {
namespace prolog {
namespace {

enum Input : size_t {
  kX,
  kWeightDq,
  kWeightUq,
  kWeightUk,
  kWeightDkv,
  kQGamma,
  kKvGamma,
  kKvCache,
  kKrCache,
  kSlots,
  kSin,
  kCos,
  kXScales,
  kDqScales,
  kUqScales,
  kDkvScales,
  kSmoothing,
  kInputCount
};
enum Output : size_t { kQuery, kQueryRope, kQLatent, kQLatentScales, kKvCacheOut, kKrCacheOut, kOutputCount };
enum Attribute : size_t {
  kSizes,
  kTokenStride,
  kCache,
  kCacheIsNz,
  kQEpsilon,
  kKvEpsilon,
  kQScale,
  kKvScale,
  kPacksQuery
};
enum Size : size_t { kTokens, kHidden, kQRank, kKvRank, kHeads, kNopeDim, kRopeDim, kSizeCount };
constexpr size_t kCacheCount = 6;

// For messages, since tiling cannot ask for the definition.
constexpr const char* kInputNames[kInputCount] = {
    "x",         "weight_dq", "weight_uq_qr", "weight_uk",     "weight_dkv_kr", "gamma_cq",
    "gamma_ckv", "kv_cache",  "kr_cache",     "slots",         "sin",           "cos",
    "x_scales",  "dq_scales", "uq_qr_scales", "dkv_kr_scales", "smoothing"};
constexpr const char* kOutputNames[kOutputCount] = {
    "query", "query_rope", "query_norm", "query_norm_scales", "kv_cache", "kr_cache"};

// With fewer weights than this, a core costs the others more in waiting than it saves them.
constexpr int64_t kLeastWeightsPerCore = 128 * 1024;
constexpr int64_t kFractalRows = 16;
constexpr int64_t kFractalRowBytes = 32;
// Each part of a sum is one more addition for the vector cores.
constexpr int64_t kMaxParts = 8;
// The keys' product is too short in int8 to hide that.
constexpr int64_t kMaxInt8QueryParts = 2;
constexpr uint32_t kBatchSchedule = 1;

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  const int64_t* sizes = ListOf(context->GetAttrs(), kSizes, kSizeCount);
  if (sizes == nullptr) return ge::GRAPH_FAILED;
  const bool packs = *context->GetAttrs()->GetBool(kPacksQuery);
  const int64_t tokens = sizes[kTokens], heads = sizes[kHeads], rope = sizes[kRopeDim];
  *context->GetOutputShape(kQuery) = gert::Shape({tokens, heads, sizes[kKvRank] + (packs ? rope : 0)});
  *context->GetOutputShape(kQueryRope) =
      packs ? gert::Shape({tokens, 1}) : gert::Shape({tokens, heads, rope});
  *context->GetOutputShape(kQLatent) = gert::Shape({sizes[kTokens], sizes[kQRank]});
  *context->GetOutputShape(kQLatentScales) = gert::Shape({sizes[kTokens], 1});
  *context->GetOutputShape(kKvCacheOut) = *context->GetInputShape(kKvCache);
  *context->GetOutputShape(kKrCacheOut) = *context->GetInputShape(kKrCache);
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  for (Output output : {kQuery, kQueryRope, kKvCacheOut, kKrCacheOut})
    context->SetOutputDataType(output, ge::DT_BF16);
  context->SetOutputDataType(kQLatent, context->GetInputDataType(kWeightUq));
  return context->SetOutputDataType(kQLatentScales, ge::DT_FLOAT);
}

uint32_t BytesOf(const gert::TilingContext& context, Input input) {
  return ge::GetSizeByDataType(context.GetInputDesc(input)->GetDataType());
}

int64_t ElementsOfInput(const gert::TilingContext& context, Input input) {
  return input < kSin ? context.GetInputShape(input)->GetStorageShape().GetShapeSize()
                      : ElementsOf(context, input);
}

bool ReadSizes(StagesTiling& t, const gert::TilingContext& context) {
  const int64_t* sizes = ListOf(context.GetAttrs(), kSizes, kSizeCount);
  K3_REQUIRE(AreSizes(sizes, kSizeCount), "sizes: expected T, He, Hcq, Hckv, N, D and Dr, each from 1 to %ld",
             kMaxSize);
  const int64_t hidden = sizes[kHidden], keyWidth = sizes[kKvRank] + sizes[kRopeDim];
  const int64_t queryWidth = sizes[kHeads] * (sizes[kNopeDim] + sizes[kRopeDim]);
  K3_REQUIRE(std::max({sizes[kQRank], keyWidth, sizes[kNopeDim]}) <= kMaxRow &&
                 sizes[kRopeDim] <= kMaxRopeDim && std::max(hidden, queryWidth) <= kMaxMatmulSize,
             "sizes: expected Hcq, Hckv + Dr and D up to %u, Dr up to %u, and He and N (D + Dr) up to %ld",
             kMaxRow, kMaxRopeDim, kMaxMatmulSize);
  const int64_t downUnit = kFractalRowBytes / BytesOf(context, kX),
                upUnit = kFractalRowBytes / BytesOf(context, kWeightUq);
  K3_REQUIRE((sizes[kKvRank] | sizes[kNopeDim] | sizes[kRopeDim]) % kFractalRows == 0 &&
                 (hidden | keyWidth) % downUnit == 0 && (sizes[kQRank] | queryWidth) % upUnit == 0,
             "sizes: expected widths that are multiples of 16, and of 32 for an int8 weight");
  t.hidden = hidden;
  t.qRank = sizes[kQRank];
  t.kvRank = sizes[kKvRank];
  t.heads = sizes[kHeads];
  t.nopeDim = sizes[kNopeDim];
  t.ropeDim = sizes[kRopeDim];

  const int64_t stride = *context.GetAttrs()->GetInt(kTokenStride);
  K3_REQUIRE(stride >= hidden && stride <= kMaxMatmulSize && stride * BytesOf(context, kX) % 2 == 0,
             "token_stride: got %ld, expected %ld to %ld, and even for int8", stride, hidden, kMaxMatmulSize);
  K3_REQUIRE((sizes[kTokens] - 1) * stride + hidden <= ElementsOfInput(context, kX),
             "x: its tokens leave its elements");
  t.products.tokens = sizes[kTokens];
  t.products.tokenStride = stride;
  return true;
}

bool ReadDenseInputs(StagesTiling& t, const gert::TilingContext& context) {
  constexpr int64_t kAbsent = -1;
  const bool downIsInt8 = BytesOf(context, kX) == 1, upIsInt8 = BytesOf(context, kWeightUq) == 1;
  const int64_t tokens = t.products.tokens, hidden = t.hidden, qRank = t.qRank,
                keyWidth = t.kvRank + t.ropeDim;
  const int64_t queryWidth = t.heads * (t.nopeDim + t.ropeDim);
  t.slotsAreInt64 = ElementsOfInput(context, kSlots) != tokens;
  t.hasRope = ElementsOf(context, kSin) != kAbsent;
  t.hasSmoothing = upIsInt8 && ElementsOf(context, kSmoothing) != kAbsent;
  const std::pair<Input, int64_t> expected[] = {{kWeightDq, hidden * qRank},
                                                {kWeightUq, qRank * queryWidth},
                                                {kWeightUk, int64_t{t.heads} * t.nopeDim * t.kvRank},
                                                {kWeightDkv, hidden * keyWidth},
                                                {kQGamma, qRank},
                                                {kKvGamma, t.kvRank},
                                                {kSlots, t.slotsAreInt64 ? 2 * tokens : tokens},
                                                {kSin, t.hasRope ? tokens * t.ropeDim : kAbsent},
                                                {kCos, t.hasRope ? tokens * t.ropeDim : kAbsent},
                                                {kXScales, downIsInt8 ? tokens : kAbsent},
                                                {kDqScales, downIsInt8 ? qRank : kAbsent},
                                                {kUqScales, upIsInt8 ? queryWidth : kAbsent},
                                                {kDkvScales, downIsInt8 ? keyWidth : kAbsent},
                                                {kSmoothing, t.hasSmoothing ? qRank : kAbsent}};
  for (const auto& [input, elements] : expected) {
    K3_REQUIRE(ElementsOfInput(context, input) == elements,
               "%s: got %ld elements, expected %ld (-1 is no tensor)", kInputNames[input],
               ElementsOfInput(context, input), elements);
  }
  const bool packs = *context.GetAttrs()->GetBool(kPacksQuery);
  t.products.packsQuery = packs;
  const int64_t perToken[] = {t.heads * (packs ? keyWidth : t.kvRank), packs ? 1 : t.heads * t.ropeDim, qRank,
                              1};
  for (Output output : {kQuery, kQueryRope, kQLatent, kQLatentScales}) {
    K3_REQUIRE(context.GetOutputShape(output)->GetStorageShape().GetShapeSize() == tokens * perToken[output],
               "%s: expected %ld elements for each token", kOutputNames[output], perToken[output]);
  }
  return true;
}

// `given` is the page and token strides. In PA_NZ a dense page holds [width / 16, page size, 16].
bool ReadCache(CacheStrides& strides, const StagesTiling& t, const gert::TilingContext& context, Input input,
               const int64_t* given, int64_t width) {
  const bool nz = *context.GetAttrs()->GetBool(kCacheIsNz);
  strides = {given[0], nz ? kFractalRows : given[1], nz ? t.pageSize * kFractalRows : kFractalRows};
  const int64_t sizes[] = {t.pages, t.pageSize, width / kFractalRows};
  const int64_t steps[] = {strides.page, strides.token, strides.chunk};
  K3_REQUIRE(Covers(ElementsOfInput(context, input), sizes, steps, kFractalRows) &&
                 IsRowStride(sizes[2], strides.chunk, kFractalRows, BytesOf(context, input)),
             "%s: its sizes and strides leave its elements", kInputNames[input]);
  return true;
}

bool ReadArguments(StagesTiling& t, const gert::TilingContext& context) {
  const gert::RuntimeAttrs* attributes = context.GetAttrs();
  const int64_t* cache = ListOf(attributes, kCache, kCacheCount);
  K3_REQUIRE(AreSizes(cache, 2), "cache: expected the pages, the page size and four strides");
  t.pages = cache[0];
  t.pageSize = cache[1];
  t.qEpsilon = *attributes->GetFloat(kQEpsilon);
  t.kvEpsilon = *attributes->GetFloat(kKvEpsilon);
  t.qScale = *attributes->GetFloat(kQScale);
  t.kvScale = *attributes->GetFloat(kKvScale);
  return ReadSizes(t, context) && ReadDenseInputs(t, context) &&
         ReadCache(t.kvCache, t, context, kKvCache, cache + 2, t.kvRank) &&
         ReadCache(t.krCache, t, context, kKrCache, cache + 4, t.ropeDim);
}

int64_t MostParts(int64_t width) { return std::min<int64_t>(kMaxParts, kMaxRow / width * kRowsOfSums); }

void TileProducts(ProductsTiling& p, const StagesTiling& t, const gert::TilingContext& context,
                  int64_t cubes) {
  const auto shape = [&](Input weight, int64_t depth, int64_t width) {
    const WeightLayout layout = weight == kWeightUk ? WeightLayout::kNd : WeightLayout::kNz;
    return MatmulShape{p.window, depth, width, BytesOf(context, weight), layout};
  };
  p.downQ = TileSplitK(shape(kWeightDq, t.hidden, t.qRank), cubes,
                       BytesOf(context, kX) == 1 ? kMaxInt8QueryParts : MostParts(t.qRank));
  p.downKv =
      TileSplitK(shape(kWeightDkv, t.hidden, t.kvRank + t.ropeDim), cubes, MostParts(t.kvRank + t.ropeDim));
  p.up = TileMatmul(shape(kWeightUq, t.qRank, t.heads * (t.nopeDim + t.ropeDim)), cubes);
  p.absorb = TileMatmul(shape(kWeightUk, t.heads * t.nopeDim, t.kvRank), cubes, t.heads);
}

// A second vector core for each cube lengthens the launch. It pays only where the cubes wait for its work.
bool OneVectorIsEnough(const ProductsTiling& p, int64_t cubes) {
  const int64_t tokens = DivideUp(p.window, cubes);
  return p.up.elementBytes == 1 ? tokens <= 2 && p.window * p.up.width <= 2 * kMaxRow * cubes : tokens <= 12;
}

// As the kernel's Window lays it out.
int64_t WorkspaceBytes(const ProductsTiling& p) {
  const auto sums = [](const MatmulTiling& product) { return product.parts * product.width * sizeof(float); };
  const int64_t queries = p.up.width * sizeof(uint16_t) + (p.up.elementBytes == 1 ? sums(p.up) : 0);
  return DivideUp(p.window, kWindowUnit) * kWindowUnit *
         (queries + kScaleStride + sums(p.downQ) + 2 * sums(p.downKv));
}

ge::graphStatus Tile(gert::TilingContext* context) {
  MlaPrologV3Tiling& tiling = *context->GetTilingData<MlaPrologV3Tiling>();
  if (!ReadArguments(tiling.vector, *context)) return ge::GRAPH_FAILED;

  const platform_ascendc::PlatformAscendC platform(context->GetPlatformInfo());
  ProductsTiling& p = tiling.vector.products;
  const int64_t atOnce = std::min(p.tokens, kMaxWindow);
  int64_t weights = 0;
  for (Input weight : {kWeightDq, kWeightUq, kWeightUk, kWeightDkv})
    weights += ElementsOfInput(*context, weight) * DivideUp(atOnce, MatmulTiling::kMaxTileRows);
  const int64_t cores = std::min(CubesToLaunch(platform, atOnce), DivideUp(weights, kLeastWeightsPerCore));
  p.window = DivideUp(p.tokens, DivideUp(p.tokens, std::min<int64_t>(kMaxWindow, 2 * cores * kMaxOwnTokens)));
  TileProducts(p, tiling.vector, *context, cores);
  // All that follows waits for this product's last step, and A3 takes weights to L0B at half of A5's rate.
  if (platform.GetCurNpuArch() == NpuArch::DAV_2201 && p.up.elementBytes != 1)
    p.up.stepDepth = std::min<int64_t>(p.up.stepDepth, matmul::kShortestRowBytes / p.up.elementBytes);
  tiling.cube = p;
  context->SetTilingKey(OneVectorIsEnough(p, cores));
  context->GetWorkspaceSizes(1)[0] = platform.GetLibApiWorkSpaceSize() + WorkspaceBytes(p);
  // The cores wait for each other, so all of them must run at once.
  context->SetScheduleMode(kBatchSchedule);
  return context->SetBlockDim(cores);
}

}  // namespace
}  // namespace prolog
}  // namespace k3

namespace ops {

// MLA's prolog. docs/source/mla-prolog.md gives the maths and the limits.
//
// `x` and the caches are flat storage. The weights are plain tensors that hold FRACTAL_NZ, but `weight_uk`
// lies by rows. An int8 weight has a scale for each column. A token whose slot is not in the cache is not
// written. `cache` holds the pages, the page size, and then the page and token strides of each cache.
class MlaPrologV3K3 : public OpDef {
 public:
  explicit MlaPrologV3K3(const char* name) : OpDef(name) {
    // The dtypes for bfloat16 weights, for an int8 up projection, and for int8 throughout.
    const k3::Types bf16(3, ge::DT_BF16), fp32(3, ge::DT_FLOAT), int32(3, ge::DT_INT32);
    const k3::Types down = {ge::DT_BF16, ge::DT_BF16, ge::DT_INT8};
    const k3::Types up = {ge::DT_BF16, ge::DT_INT8, ge::DT_INT8};
    k3::Declare(Input("x"), down);              // [T, He]
    k3::Declare(Input("weight_dq"), down);      // [He, Hcq]
    k3::Declare(Input("weight_uq_qr"), up);     // [Hcq, N (D + Dr)]
    k3::Declare(Input("weight_uk"), bf16);      // [N, D, Hckv]
    k3::Declare(Input("weight_dkv_kr"), down);  // [He, Hckv + Dr]
    k3::Declare(Input("gamma_cq"), bf16);
    k3::Declare(Input("gamma_ckv"), bf16);
    k3::Declare(Input("kv_cache"), bf16);
    k3::Declare(Input("kr_cache"), bf16);
    k3::Declare(Input("slots"), int32);  // [T], or int64 viewed as [2 T]
    k3::Declare(Input("sin"), bf16, OPTIONAL);
    k3::Declare(Input("cos"), bf16, OPTIONAL);
    k3::Declare(Input("x_scales"), fp32, OPTIONAL);
    k3::Declare(Input("dq_scales"), fp32, OPTIONAL);
    k3::Declare(Input("uq_qr_scales"), fp32, OPTIONAL);
    k3::Declare(Input("dkv_kr_scales"), fp32, OPTIONAL);
    k3::Declare(Input("smoothing"), fp32, OPTIONAL);
    k3::Declare(Output("query"), bf16);              // [T, N, Hckv]
    k3::Declare(Output("query_rope"), bf16);         // [T, N, Dr]
    k3::Declare(Output("query_norm"), up);           // [T, Hcq]
    k3::Declare(Output("query_norm_scales"), fp32);  // [T, 1], written if query_norm is int8
    k3::Declare(Output("kv_cache"), bf16);
    k3::Declare(Output("kr_cache"), bf16);
    Attr("sizes").AttrType(REQUIRED).ListInt();     // T, He, Hcq, Hckv, N, D, Dr
    Attr("token_stride").AttrType(REQUIRED).Int();  // of x
    Attr("cache").AttrType(REQUIRED).ListInt();
    Attr("cache_is_nz").AttrType(REQUIRED).Bool();
    Attr("epsilon_cq").AttrType(REQUIRED).Float();
    Attr("epsilon_ckv").AttrType(REQUIRED).Float();
    Attr("scale_cq").AttrType(REQUIRED).Float();
    Attr("scale_ckv").AttrType(REQUIRED).Float();
    // Then `query` is [T, N, Hckv + Dr], and `query_rope` is [T, 1] and not written.
    Attr("packs_query").AttrType(REQUIRED).Bool();
    SetInferShape(k3::prolog::InferShape).SetInferDataType(k3::prolog::InferDataType);
    AICore().SetTiling(k3::prolog::Tile).AddConfig("ascend910_93").AddConfig("ascend950");
  }
};

OP_ADD(MlaPrologV3K3);

}  // namespace ops
