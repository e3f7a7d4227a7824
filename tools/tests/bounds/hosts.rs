//! Hosts that forbid what the broker would rather use. A seccomp filter stands in for each.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, sock_filter};
use millrun_engine::batch::Codec;

use crate::broker::{Broker, Confine, batch, produce};

/// Fails a system call with `errno`. If `flags` are given, only when its third argument has one of them.
fn refuse(call: libc::c_long, flags: Option<i32>, errno: i32) -> std::io::Result<()> {
    let step = |code: u32, k: u32, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let third_argument = std::mem::offset_of!(libc::seccomp_data, args) as u32 + 16;
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, call as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, third_argument, 0),
        step(BPF_JMP | BPF_JSET, flags.unwrap_or(0) as u32, flags.is_some().into()),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the program outlives the call, which copies it.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as libc::c_ulong, &raw const program) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

async fn says_once_and_loses_nothing(confine: Confine, notice: &str) -> Broker {
    let mut broker = Broker::start(&[], confine);
    broker.create(2, &[("segment.bytes".into(), "1048576".into())]).await;
    let mut connection = broker.connect().await;
    for value_bytes in [100, 300_000].repeat(10) {
        produce(&mut connection, 0..2, &batch(value_bytes, Codec::None)).await.unwrap();
    }
    assert_eq!(broker.log().matches(notice).count(), 1, "{}", broker.log());
    broker.kill_and_restart();
    assert_eq!(broker.count().await, 40);
    broker
}

#[tokio::test]
async fn it_falls_back_to_threads_where_io_uring_is_forbidden() {
    let as_docker_does = || refuse(libc::SYS_io_uring_setup, None, libc::EPERM);
    assert_eq!(says_once_and_loses_nothing(as_docker_does, "io_uring is not available").await.io, "threads");
}

#[tokio::test]
async fn it_writes_through_the_page_cache_where_direct_io_is_refused() {
    says_once_and_loses_nothing(|| refuse(libc::SYS_openat, Some(libc::O_DIRECT), libc::EINVAL), "refuses O_DIRECT")
        .await;
}
