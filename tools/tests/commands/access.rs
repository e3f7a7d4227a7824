//! `millrun user`, and the other commands with a login and TLS.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::TempDir;

use crate::harness::{Broker, Outcome, SERVE, directory, millrun, until};

const PASSWORD: &str = " sésame:open,1 ";

fn run_in(place: &TempDir, words: &str, input: &str) -> Outcome {
    Outcome::of(millrun(words).current_dir(place), input.as_bytes())
}

/// Writes `cert.pem` and `key.pem`, as an editor on Windows would.
fn certify(place: &Path) {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned(), "127.0.0.1".to_owned()]).unwrap();
    for (name, pem) in [("cert.pem", made.cert.pem()), ("key.pem", made.signing_key.serialize_pem())] {
        std::fs::write(place.join(name), format!("\u{feff}{}", pem.trim_end().replace('\n', "\r\n"))).unwrap();
    }
}

/// A broker with TLS on every listener, and the administrator `root`.
struct Secured {
    broker: Broker,
    place: TempDir,
}

impl Secured {
    fn start() -> Self {
        let place = directory();
        certify(place.path());
        run_in(&place, "user add root --data-dir data", PASSWORD).text();
        let log = std::fs::File::create(place.path().join("log")).unwrap();
        let flags = "--memory 64MiB --data-dir data --tls-cert cert.pem --tls-key key.pem".split(' ');
        Self { broker: Broker::start_with(|serve| serve.args(flags).current_dir(&place).stderr(log)), place }
    }

    fn address(&self, listener: &str) -> String {
        self.broker.ready[listener].as_str().unwrap().replace("127.0.0.1", "localhost")
    }

    fn command(&self, user: &str, words: &str) -> Command {
        let (mut command, server) = (millrun(words), format!("https://{}", self.address("http")));
        let login = [("MILLRUN_USER", user), ("MILLRUN_PASSWORD", PASSWORD), ("MILLRUN_TLS_CA", "cert.pem")];
        command.current_dir(&self.place).env("MILLRUN_SERVER", server).envs(login);
        command
    }

    fn run(&self, user: &str, words: &str, input: &str) -> Outcome {
        Outcome::of(&mut self.command(user, words), input.as_bytes())
    }
}

#[test]
fn commands_log_in_over_tls_and_can_do_what_was_granted() {
    let secured = Secured::start();
    let [root, shop] =
        ["root", "shop"].map(|user| (&secured, user)).map(|(it, user)| move |words: &str| it.run(user, words, ""));
    secured.run("root", "user add shop", &format!("\u{feff}{PASSWORD}\r\n")).text();
    root("topic create orders --topic-config segment.bytes=1048576").text();
    root("topic create secret").text();
    root("queue create jobs").text();
    root("user grant shop read,write order* queue:jobs").text();

    // These fill several segments, and are read back from their files through more than a socket's buffers.
    let lines = String::from_iter((0..40).map(|n| format!("{}\n", format!("{n:04}").repeat(50_000))));
    for (target, until) in [("orders", "--until end"), ("queue:jobs", "--count 40")] {
        secured.run("shop", &format!("produce {target}"), &lines).text();
        assert!(shop(&format!("consume {target} {until}")).text() == lines, "{target}");
    }
    assert_eq!(shop("topic list --json").json().as_array().unwrap().len(), 1);
    shop("consume secret --until end").fails(1, "refused for user 'shop'");
    shop("topic delete orders --yes").fails(1, "TopicAuthorizationFailed");
    shop("user list").fails(1, "refused for user 'shop'");

    let left = json!([{ "kind": "topic", "vhost": "/", "pattern": "order*", "rights": { "read": true, "write": true, "configure": false } }]);
    assert_eq!(root("user revoke shop all queue:jobs --json").json()["grants"], left);
    shop("produce queue:jobs more").fails(1, "refused for user 'shop'");
    secured.run("root", "user edit shop --new-password", "another").text();
    shop("lag").fails(1, "the login was refused");
    secured.run("shop", "lag --password-file -", "another\n").text();
    root("user delete root --yes").fails(1, "no administrator");
    root("user delete shop").fails(2, "--yes");
    root("user delete shop --yes").text();

    let mut search = Command::new("grep");
    search.args(["-rqF", "-e", PASSWORD.trim(), "-e", "another", "data", "log"]).current_dir(&secured.place);
    assert_eq!(search.status().unwrap().code(), Some(1), "no file has a password");
}

#[test]
fn the_benchmark_logs_in_over_tls() {
    let secured = Secured::start();
    let (kafka, amqp) = (secured.address("kafka"), secured.address("amqp"));
    for words in [
        format!("--kafka {kafka} --tls --partitions 2 --sasl-mechanism scram-sha-512"),
        format!("--kafka {kafka} --tls --partitions 2 --sasl-mechanism plain"),
        format!("--amqp amqps://root@{amqp}"),
    ] {
        let report = secured.run("root", &format!("bench {words} --duration 200ms --warmup 0 --bytes 2MiB --json"), "");
        assert_eq!(report.json()["check"]["passed"], true, "{words}");
    }
    secured.run("nobody", &format!("bench --kafka {kafka} --tls"), "").fails(1, "Invalid username or password");
    secured.run("root", &format!("bench --kafka {kafka}"), "").fails(1, "the connection was lost");
}

#[test]
fn a_password_on_a_command_line_is_refused_and_not_repeated() {
    for words in ["lag --server http://ann:s3cret@localhost:1", "bench --amqp amqp://ann:s3cret@localhost:1"] {
        let outcome = Outcome::of(&mut millrun(words), b"");
        assert!(outcome.status == 2 && !outcome.err.contains("s3cret"), "{outcome:?}");
    }
    Outcome::of(&mut millrun("lag --server http://localhost:1 --user ann"), b"").fails(2, "MILLRUN_PASSWORD");
}

#[test]
fn a_hangup_brings_in_a_new_certificate_but_not_a_broken_one() {
    let secured = Secured::start();
    let (file, log) = (|name| secured.place.path().join(name), secured.place.path().join("log"));
    let hang_up_until = |line: &str| {
        kill_process(Pid::from_child(&secured.broker.process.0), Signal::HUP).unwrap();
        until(|| std::fs::read_to_string(&log).unwrap().contains(line));
    };
    std::fs::write(file("key.pem"), "").unwrap();
    hang_up_until("kept the old TLS certificate");
    secured.run("root", "lag", "").text();
    certify(secured.place.path());
    secured.run("root", "lag", "").fails(3, "--tls-ca");
    hang_up_until("read the TLS certificate again");
    secured.run("root", "lag", "").text();
}

#[test]
fn unusable_tls_settings_are_refused_with_the_cause() {
    let (place, other) = (directory(), directory());
    [&place, &other].iter().for_each(|place| certify(place.path()));
    for (flags, cause) in [
        ("--tls-cert cert.pem", "both --tls-cert and --tls-key"),
        ("--tls-listeners kafka", "both --tls-cert and --tls-key"),
        ("--tls-cert absent.pem --tls-key key.pem", "absent.pem: No such file"),
        ("--tls-cert key.pem --tls-key cert.pem", "key.pem: expected certificates"),
        (&format!("--tls-cert cert.pem --tls-key {}/key.pem", other.path().display()), "is not the key of"),
    ] {
        run_in(&place, &format!("{SERVE} {flags}"), "").fails(2, cause);
    }
}

#[test]
fn users_are_edited_offline_in_a_directory_that_is_made_private() {
    let place = directory();
    let data = place.path().join("data");
    run_in(&place, "user list --data-dir data", "").fails(1, "not a Millrun data directory");
    std::fs::create_dir(&data).unwrap();
    std::fs::set_permissions(&data, PermissionsExt::from_mode(0o755)).unwrap();
    let start = || {
        Broker::start_with(|serve| {
            serve.args(["--memory", "64MiB", "--data-dir", "data"]).current_dir(&place).stderr(Stdio::null())
        })
    };

    let broker = start();
    assert_eq!(data.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    run_in(&place, "user add root --data-dir data", PASSWORD).fails(1, "Leave out --data-dir");
    drop(broker);

    run_in(&place, "user add root --data-dir data", "\n").fails(2, "expected a password");
    run_in(&place, "user add root --data-dir data", "a\0b\0c\0\n\0").fails(2, "UTF-16");
    run_in(&place, "user add root --data-dir data", "a\0\n\0").fails(2, "in UTF-8");
    assert_eq!(run_in(&place, "user add root --data-dir data --json", PASSWORD).json()["role"], "admin");
    assert_eq!(run_in(&place, "user add shop --data-dir data --json", PASSWORD).json()["role"], "client");
    run_in(&place, "user grant shop read ^orders.*$ --data-dir data", "").fails(2, "only ASCII letters");
    run_in(&place, "user grant shop all queue:* --vhost jobs --data-dir data", "").text();
    assert!(run_in(&place, "user list --data-dir data", "").text().contains("read,write,configure  queue:*"));
    start().run("lag").fails(1, "--user");
}
