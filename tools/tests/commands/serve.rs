//! `serve` and its settings, and `bench` on a broker of its own.

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Broker, Outcome, SERVE, directory, millrun};

#[test]
fn flags_win_over_variables_which_win_over_the_file_however_it_was_saved() {
    let settings = directory();
    let text = "memory = \"40MiB\"\npartitions = 2\ndata-dir = \"file\"\n[topic-default]\nsegment.ms = 777";
    for saved in [format!("{text}\n"), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
        let path = settings.path().join("millrun.toml");
        std::fs::write(&path, saved).unwrap();
        let variables = [("MILLRUN_PARTITIONS", "3"), ("MILLRUN_DATA_DIR", "variable")];
        let broker =
            Broker::start_with(|serve| serve.envs(variables).args(["--data-dir", "flag", "--config"]).arg(path));
        assert_eq!(broker.ready["memory_bytes"], 40 << 20);
        assert!(broker.ready["data_dir"].as_str().unwrap().ends_with("/flag"));
        assert_eq!(broker.run("topic create t --json").json()["partitions"], 3);
        assert!(broker.run("topic show t").text().contains("777"));
    }
}

#[test]
fn a_bad_config_file_is_refused_with_the_cause() {
    let place = directory();
    for (text, cause) in [
        (&b"memroy = \"1GiB\""[..], "bad.toml: there is no setting `memroy`. Did you mean `memory`?"),
        (b"memory = \"lots\"", "bad.toml: invalid value 'lots'"),
        (b"io = \"fast\"", "expected one of auto, io_uring, threads"),
        (b"data_dir = \"a\"\ndata-dir = \"b\"", "the same setting"),
        (b"\r\nmemory = 2GiB", "line 2"),
        (b"\xff\xfem\0", "UTF-8"),
    ] {
        std::fs::write(place.path().join("bad.toml"), text).unwrap();
        let mut serve = millrun(&format!("{SERVE} --config bad.toml"));
        fails_in_one_line(Outcome::of(serve.current_dir(&place), b""), 2, cause);
    }
}

#[test]
fn a_taken_port_or_directory_is_named_with_the_remedy() {
    let (broker, place) = (Broker::start(), directory());
    let [http, data] = ["http", "data_dir"].map(|name| broker.ready[name].as_str().unwrap());
    for (http, data, remedy) in [(http, "other", "with --http"), ("127.0.0.1:0", data, "another --data-dir")] {
        let mut serve = millrun(&format!("serve --kafka 127.0.0.1:0 --amqp 127.0.0.1:0 --http {http} --data-dir"));
        fails_in_one_line(Outcome::of(serve.arg(data).current_dir(&place), b""), 1, remedy);
    }
}

#[track_caller]
fn fails_in_one_line(outcome: Outcome, status: i32, words: &str) {
    assert_eq!(outcome.err.lines().count(), 1, "{}", outcome.err);
    outcome.fails(status, words);
}

#[test]
fn a_signal_ends_the_broker_cleanly_and_then_it_is_unreachable() {
    let mut broker = Broker::start();
    kill_process(Pid::from_child(&broker.process.0), Signal::TERM).unwrap();
    assert!(broker.process.0.wait().unwrap().success());
    fails_in_one_line(broker.run("lag"), 3, "millrun serve");
}

#[test]
fn the_benchmark_reads_back_the_lines_of_a_file_from_its_own_broker() {
    let place = directory();
    std::fs::write(place.path().join("input.log"), "first line\r\nsecond line").unwrap();
    let mut bench = millrun("bench --input input.log --duration 200ms --warmup 0 --bytes 1MiB --partitions 2 --json");
    // These are some other broker's.
    bench.envs([("MILLRUN_ADVERTISE", "127.0.0.1:0"), ("MILLRUN_CONFIG", "absent.toml")]);
    let report = Outcome::of(bench.current_dir(&place).env("TMPDIR", place.path()), b"").json();
    assert!(report["produce"]["messages"].as_u64() > Some(0) && report["check"]["passed"] == true, "{report}");
    assert_eq!(place.path().read_dir().unwrap().count(), 1, "the broker's data is gone");
}
