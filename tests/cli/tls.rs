//! `serve` and `reduce --from` through TLS.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use crate::support::Sandbox;

const SERVER: &str = "job --tls-cert server.pem --tls-key server.key";
const CLIENT: &str = "--tls-cert client.pem --tls-key client.key";

/// A job, and certificates from the authority `ca.pem`. Nobody has one from `stranger.pem`.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --workload terasort --bytes 12m --maps 3 --partitions 2");
    let [ca, _] = ["ca", "stranger"].map(|name| {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        sandbox.write(format!("{name}.pem"), issuer.pem());
        issuer
    });
    for (name, host) in [("server", "127.0.0.1"), ("client", "client.test")] {
        let (params, key) =
            (CertificateParams::new([host.into()]).unwrap(), KeyPair::generate().unwrap());
        sandbox.write(format!("{name}.pem"), params.signed_by(&key, &ca).unwrap().pem());
        sandbox.write(format!("{name}.key"), key.serialize_pem());
    }
    sandbox
}

#[test]
fn a_job_is_the_same_through_tls_staged_and_in_one_pass() {
    let sandbox = sandbox();
    sandbox.ok("reduce job --output plain");
    // A bundle as `cat` makes it: of a file without its last newline, and one with a byte-order mark.
    let bundle = [
        sandbox.read("stranger.pem").trim_ascii_end(),
        "\u{feff}".as_bytes(),
        &sandbox.read("ca.pem"),
    ]
    .concat();
    sandbox.write("ca.pem", bundle);
    let (_server, address) = sandbox.serve(&format!("{SERVER} --tls-ca ca.pem"));
    for (out, flags) in [("a", "--one-pass never"), ("b", "--one-pass always"), ("c", "--io sync")]
    {
        sandbox.ok(&format!(
            "reduce job --from {address} --tls-ca ca.pem {CLIENT} {flags} --output {out}"
        ));
        for part in ["part-r-00000", "part-r-00001"] {
            assert!(sandbox.read(format!("{out}/{part}")) == sandbox.read(format!("plain/{part}")));
        }
    }
}

#[test]
fn a_peer_that_is_not_trusted_is_refused_at_once() {
    let sandbox = sandbox();
    let (_server, address) = sandbox.serve(&format!("{SERVER} --tls-ca ca.pem"));
    let (_misnamed, misnamed) = sandbox.serve(&format!("job {CLIENT}"));
    let (_plain, plain) = sandbox.serve("job");
    for (address, flags, words) in [
        (&address, &*format!("--tls-ca stranger.pem {CLIENT}"), "UnknownIssuer"),
        (&address, "--tls-ca ca.pem", "CertificateRequired"),
        (&misnamed, "--tls-ca ca.pem", "not valid for name"),
        (&plain, "--tls-ca ca.pem", "TLS"),
        (&address, "", "TLS"),
    ] {
        let started = std::time::Instant::now();
        sandbox.exits(&format!("reduce job --from {address} {flags} --output out"), 1, &[words]);
        assert!(started.elapsed().as_secs() < 60 && !sandbox.path("out/_SUCCESS").exists());
    }
}

#[test]
fn a_wrong_file_is_named_and_no_key_is_shown() {
    let sandbox = sandbox();
    let key = String::from_utf8(sandbox.read("server.key")).unwrap();
    sandbox.write("cut.key", &key[..key.len() - 40]);
    for (flags, words) in [
        ("--tls-cert server.pem --tls-key cut.key", "--tls-key cut.key: its PEM is damaged"),
        ("--tls-cert server.key --tls-key server.key", "it has no PEM certificate"),
        ("--tls-cert server.pem --tls-key client.key", "match the key in --tls-key"),
        ("--tls-cert server.pem --tls-key -----BEGIN", "and not its text"),
        ("--tls-ca ca.pem", "needs --tls-cert"),
    ] {
        let message =
            sandbox.exits(&format!("serve job --listen 127.0.0.1:0 {flags}"), 2, &[words]);
        assert!(!message.contains(key.lines().nth(1).unwrap()));
    }
    let required = "reduce job --from 127.0.0.1:1 -D mapreduce.shuffle.ssl.enabled=true";
    sandbox.exits(required, 2, &["--tls-ca"]);
}
