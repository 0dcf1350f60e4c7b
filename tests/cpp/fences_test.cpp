// One GPU cannot show a missing fence between GPUs, so these read the compiled code.
#include <gtest/gtest.h>

#include <fstream>
#include <initializer_list>
#include <sstream>
#include <string>

namespace {

std::string all_ptx() {
  std::ostringstream text;
  text << std::ifstream(FENCES_PTX).rdbuf();
  return text.str();
}

std::string kernel(const std::string& name) {
  const std::string ptx = all_ptx();
  const std::size_t begin = ptx.find(".entry " + name + "(");
  return begin == std::string::npos ? ""
                                    : ptx.substr(begin, ptx.find(".entry ", begin + 1) - begin);
}

void expect_in_order(const std::string& name, std::initializer_list<const char*> instructions) {
  const std::string code = kernel(name);
  std::size_t place = 0;
  for (const char* instruction : instructions) {
    place = code.find(instruction, place);
    ASSERT_NE(place, std::string::npos) << name << " lacks " << instruction << " at its turn";
    ++place;
  }
}

constexpr auto kBulkLoad = "cp.async.bulk.shared::cta.global";
constexpr auto kBulkStore = "cp.async.bulk.global.shared::cta";

TEST(Fences, BulkStoresAreCompleteAndReleasedAtSystemScopeBeforeASignal) {
  expect_in_order("publishing",
                  {kBulkStore, "cp.async.bulk.commit_group", "cp.async.bulk.wait_group 0",
                   "bar.warp.sync", "fence.release.sys", "st.relaxed.sys"});
}

TEST(Fences, ASignalIsAcquiredAtSystemScopeAndPassedToTheAsyncProxyBeforeABulkLoad) {
  for (const char* name : {"awaiting", "awaiting_peers"}) {
    expect_in_order(name, {"ld.acquire.sys", "bar.warp.sync", "fence.proxy.async.global", kBulkLoad,
                           "mbarrier.try_wait", kBulkStore});
  }
}

TEST(Fences, APartThatIsNotLastHandsItsWritesToTheOneThatIs) {
  expect_in_order("arriving", {"bar.warp.sync", "atom.add.acq_rel.gpu", "bar.warp.sync"});
}

TEST(Fences, TheStageIsFencedBetweenOrdinaryAccessesAndCopies) {
  expect_in_order("sharing_the_stage",
                  {"cp.async.bulk.wait_group.read", "st.shared", "fence.proxy.async.shared::cta",
                   "bar.warp.sync", kBulkLoad});
  expect_in_order("folding",
                  {"mbarrier.try_wait", "ld.shared.v4", "fence.proxy.async.shared::cta"});
}

TEST(Fences, NothingIsReadThroughTheCacheThatMissesPeersWrites) {
  const std::string code = kernel("folding");
  ASSERT_NE(code.find("ld.acquire.sys"), std::string::npos);
  EXPECT_EQ(all_ptx().find("ld.global.nc"), std::string::npos);
}

TEST(Fences, NoProxyFenceAlsoFlushesTheWholeGpu) {
  EXPECT_EQ(all_ptx().find("fence.proxy.async;"), std::string::npos);
}

}  // namespace
