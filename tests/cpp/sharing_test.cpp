// The sockets of set-up, and forked children.
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>

#include "fanfold/fanfold.hpp"
#include "internode/sendrecv/interfaces.hpp"
#include "memory/descriptors.hpp"
#include "threads.hpp"

namespace fanfold::tests {
namespace {

using namespace std::chrono_literals;

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

bool maps_a_window() {
  std::ifstream maps("/proc/self/maps");
  return std::string(std::istreambuf_iterator<char>(maps), {}).find("memfd:fanfold") !=
         std::string::npos;
}

/// The start of what a rank tells its peers of its socket.
struct Address {
  sockaddr_un name;
  socklen_t length;
};

/// A datagram with two descriptors and no secret.
void send_stray_files(Address to) {
  const cpu::File socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0));
  const std::array files{STDERR_FILENO, STDERR_FILENO};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(files))> control{};
  msghdr message{&to.name, to.length, nullptr, 0, control.data(), control.size(), 0};
  *CMSG_FIRSTHDR(&message) = {CMSG_LEN(sizeof(files)), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), files.data(), sizeof(files));
  sendmsg(socket.descriptor(), &message, 0);
}

/// Calls `action` with this rank's address as it is gathered.
Bootstrap watching(const Bootstrap& bootstrap, const std::function<void(Address)>& action) {
  return {bootstrap.rank, bootstrap.num_ranks, [=](auto mine, auto all) {
            Address address{};
            if (mine.size() >= sizeof(address)) std::memcpy(&address, mine.data(), sizeof(address));
            if (address.name.sun_family == AF_UNIX) action(address);
            bootstrap.all_gather(mine, all);
          }};
}

TEST(Descriptors, ThoseThatNobodyAskedForAreClosed) {
  const auto before = open_descriptors();
  AllGather all_gather(2);
  expect_exact(2, [&](int rank) {
    const auto files = cpu::pass_around(watching(all_gather.of(rank), send_stray_files),
                                        {rank, 2, 2}, cpu::File(dup(STDERR_FILENO)));
    return std::string(files.at(1 - rank).is_open() ? "" : "no file came");
  });
  EXPECT_EQ(open_descriptors(), before);
}

TEST(Descriptors, StrayMessagesDoNotPutOffTheDeadline) {
  AllGather all_gather(2);
  expect_exact(2, [&](int rank) -> std::string {
    std::jthread strays;
    const auto keep_sending = [&](Address to) {
      strays = std::jthread([to](const std::stop_token& stop) {
        for (; !stop.stop_requested(); std::this_thread::sleep_for(10ms)) send_stray_files(to);
      });
    };
    // Rank 1 sends nothing.
    const cpu::File mine(rank == 0 ? dup(STDERR_FILENO) : -1);
    EXPECT_THROW(
        cpu::pass_around(watching(all_gather.of(rank), keep_sending), {rank, 2, 2}, mine, 100ms),
        Error);
    return "";
  });
}

TEST(Descriptors, APeerOfAnotherUserIsRefused) {
  if (getuid() != 0) GTEST_SKIP() << "only root can become another user";
  AllGather all_gather(2);
  expect_exact(2, [&](int rank) -> std::string {
    // Unlike setuid, the system call changes only this thread.
    if (rank == 1 && syscall(SYS_setresuid, 4321, 0, 0) != 0) return "cannot change the user";
    try {
      cpu::pass_around(all_gather.of(rank), {rank, 2, 2}, cpu::File(dup(STDERR_FILENO)));
    } catch (const Error& error) {
      return std::string(error.what()).find("as user 4321") == std::string::npos ? error.what()
                                                                                 : "";
    }
    return "the file was taken";
  });
}

TEST(Forks, AChildHasNoWindowsAndItsCallsAreRefused) {
  AllGather all_gather(1);
  std::optional<Group> group(std::in_place, all_gather.of(0), GroupOptions{});
  ASSERT_TRUE(maps_a_window());
  const pid_t child = fork();
  if (child == 0) {
    bool is_refused = false;
    try {
      group->reject(nullptr);
    } catch (const Error&) {
      is_refused = true;
    }
    const bool had_windows = maps_a_window();
    group.reset();
    std::_Exit(is_refused && !had_windows ? EXIT_SUCCESS : EXIT_FAILURE);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Interfaces, AreChosenByNcclsRules) {
  EXPECT_TRUE(net::is_selected("eth10", "ib,eth1"));
  EXPECT_FALSE(net::is_selected("eth10", "=ib0,eth1"));
  EXPECT_TRUE(net::is_selected("eth1", "=ib0,eth1"));
  EXPECT_FALSE(net::is_selected("docker0", "^lo,docker"));
  EXPECT_TRUE(net::is_selected("docker01", "^=lo,docker0"));
  EXPECT_EQ(ntohl(net::choose_address("=lo").v4.sin_addr.s_addr), INADDR_LOOPBACK);
  EXPECT_THROW(net::choose_address("no-such-interface"), Error);
}

}  // namespace
}  // namespace fanfold::tests
